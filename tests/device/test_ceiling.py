"""What a device keeps to itself, even when its gateway offers a job that it should have refused."""

import shutil
from contextlib import closing
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from deployment import TINY_JOB, in_process, write_rows
from edgefl.transport.events import Events
from edgefl.uplink.membership import job_in
from edgefl.uplink.session import Contact
from edgefl_device.accounts import Accounts, Declined, privacy_status, set_ceiling
from edgefl_device.allowance import Allowance, Limits
from edgefl_device.member import Duties, Member
from edgefl_device.parcels import PACKED
from edgefl_device.store import DeviceStore
from edgefl_models.errors import EdgeflError


@pytest.fixture(scope="module")
def offered(tmp_path_factory):
    """Device "a" holds a one-shot job with centroids, and without differential privacy."""
    folder = tmp_path_factory.mktemp("ceiling")
    (folder / "job.toml").write_text(TINY_JOB)
    gateway, rows = folder / "gateway", write_rows(folder / "rows.csv", 60, seed=0)
    in_process(
        *("gateway", "init", gateway, "--job", folder / "job.toml", "--sample", rows),
        *("--broker", "mqtt://127.0.0.1:1", "--set=method=one-shot"),
        "--set=one_shot.gate=centroids",
    )
    in_process("gateway", "invite", gateway, "a", "--out", folder)
    in_process("gateway", "pack", gateway, "a", folder / "a.job")
    in_process(
        "device", "unpack", folder / "a", folder / "a.job", "--token-file", folder / "a.token"
    )
    in_process("device", "allow", folder / "a", "model")
    return folder


@pytest.fixture
def store(offered, tmp_path):
    store = DeviceStore(shutil.copytree(offered / "a", tmp_path / "a"))
    with closing(store.database):
        yield store


def claim_privacy(store, **changes):
    membership = store.membership()
    job = job_in(membership.offer)
    job = replace(job, privacy=replace(job.privacy, epsilon=1.0), **changes)
    offer = replace(membership.offer, job=msgspec.json.encode(job.to_table()))
    store.save_membership(replace(membership, offer=offer))
    return job


def pack(store, rows, *options):
    in_process("device", "pack", store.folder, store.folder.parent / "up", "--data", rows, *options)


def test_a_ceiling_given_for_one_parcel_stops_every_unprotected_upload(store, offered):
    for options in (["--max-epsilon", 3], []):
        with pytest.raises(EdgeflError, match="allows only"):
            pack(store, offered / "rows.csv", *options)


def test_centroids_do_not_leave_under_a_job_that_claims_an_epsilon(store, offered):
    set_ceiling(store.database, 3, None)
    claim_privacy(store)
    with pytest.raises(EdgeflError, match="without noise"):
        pack(store, offered / "rows.csv")


def test_a_private_upload_is_charged_and_cannot_be_trained_twice(store, offered):
    claim_privacy(store, tables={"one_shot": {"gate": "uniform"}})
    pack(store, offered / "rows.csv", "--max-epsilon", 3, "--threads", 1)
    assert 0.5 < privacy_status(store)["epsilon"] <= 1
    spent = privacy_status(store)
    store.save_pending(None, None)
    pack(store, offered / "rows.csv")
    assert privacy_status(store) == spent
    store.database.delete(PACKED)
    with pytest.raises(EdgeflError, match="is spent"):
        pack(store, offered / "rows.csv")


def test_a_pool_that_claims_an_epsilon_gets_no_ledger(store):
    accounts = Accounts(store, claim_privacy(store, method="pooled-experts"))
    with pytest.raises(Declined, match="hidden state"), accounts.ledger():
        pass


@pytest.mark.parametrize("ceiling", [None, 3])
def test_under_a_ceiling_no_job_learns_validation_scores_or_memory(store, offered, ceiling):
    set_ceiling(store.database, ceiling, None)
    sent, job = [], job_in(store.membership().offer)
    session = SimpleNamespace(first_serial=1, send=sent.append)
    duties, allowance = Duties(validation=offered / "rows.csv"), Allowance(Limits(), store.database)
    with closing(Events()) as events:
        Member(job, store, session, events, duties, allowance).on_contact(Contact(fresh=True))
    vitals = sent[0].vitals
    assert vitals.validates == (vitals.memory_mb is not None) == (ceiling is None)
