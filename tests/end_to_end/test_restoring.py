"""A restored gateway learns from its devices what came after the backup."""

import shutil
from contextlib import closing

import pytest

import edgefl
from deployment import PASSPHRASE, TINY_JOB, finish, wait_for, write_rows
from edgefl.rounds.gateway_state import Releases, SaveReleases
from edgefl.wire.keys import Identity
from edgefl.wire.messages import Recollection, Retractions
from edgefl_gateway.membership import fingerprint
from edgefl_gateway.releases import save_releases, signer
from edgefl_gateway.restoration import WAIT_FOR_OTHERS_S, Witnesses, begin_era
from edgefl_gateway.store import GatewayStore

UNMASKED = "round.min_devices=1", "round.quorum=1", "privacy.secure_sum=false", "release.margin=1"
NOISED = {
    "privacy.unit": "device",
    "privacy.epsilon": 8,
    "privacy.secure_sum": False,
    "round.min_devices": 2000,
}


def test_a_restore_forgets_neither_a_revocation_nor_a_rollback(deployment, tmp_path):
    deployment.init(*UNMASKED, "rounds=2", "round.release_every=1")
    gateway, backup = edgefl.Gateway(deployment.gateway), tmp_path / "backup"
    running = deployment.start_gateway()
    for name in ("pi", "stolen"):
        deployment.enrol(name)
    finish(deployment.start_device("pi", "--until-done"))
    gateway.backup(backup, passphrase=PASSPHRASE)
    gateway.revoke("stolen")
    gateway.rollback()
    finish(deployment.start_device("pi", "--until-done", trains=False))
    running.stop()
    shutil.rmtree(deployment.gateway)

    gateway.restore(backup, passphrase=PASSPHRASE)
    assert gateway.status()["release_round"] == 2
    gateway.extend(1)
    deployment.start_gateway()
    deployment.start_device("stolen")
    wait_for(lambda: deployment.state_of("stolen") == "idle")
    wait_for(lambda: "1 have answered, 2 needed" in gateway.status()["waiting_for"])
    deployment.start_device("pi", trains=False)
    wait_for(lambda: deployment.status("stolen")["state"] == "revoked")
    wait_for(lambda: deployment.status("pi")["release"] == 4)
    status = gateway.status()
    assert (status["round"], status["release"], status["release_round"]) == (2, 4, 1)


@pytest.mark.slow
@pytest.mark.parametrize("rotated", [False, True])
def test_a_plain_copy_that_is_put_back_goes_on(deployment, tmp_path, rotated):
    deployment.init(*UNMASKED, "round.release_every=1")
    gateway = edgefl.Gateway(deployment.gateway)
    running = deployment.start_gateway()
    deployment.enrol("pi")
    running.stop()
    shutil.copytree(deployment.gateway, tmp_path / "copy")
    if rotated:
        gateway.rotate()
    running = deployment.start_gateway()
    deployment.start_device("pi")
    wait_for(lambda: gateway.status()["done"] and deployment.status("pi")["done"])
    running.stop()
    shutil.rmtree(deployment.gateway)
    (tmp_path / "copy").rename(deployment.gateway)

    deployment.start_gateway()
    wait_for(lambda: gateway.status()["done"] and deployment.status("pi")["release"] == 6)
    assert gateway.status()["devices"][0]["problem"] == ""
    assert [entry["event"] for entry in gateway.log()].count("restore") == 1


@pytest.fixture(scope="module")
def noised_backup(tmp_path_factory):
    """Of a job with device-level privacy and three devices, before its first round."""
    folder = tmp_path_factory.mktemp("noised")
    (folder / "job.toml").write_text(TINY_JOB)
    lost, sample = edgefl.Gateway(folder / "lost"), write_rows(folder / "rows.csv", 60, 0)
    lost.init(job=folder / "job.toml", broker="mqtt://127.0.0.1:1", sample=sample, settings=NOISED)
    lost.invite("a", "b", "c")
    with closing((store := GatewayStore(lost.folder)).database):
        for name in "abc":
            store.enrol(name, Identity.generate().public)
        era = store.setup().era
    lost.backup(folder / "backup", passphrase=PASSPHRASE)
    return folder / "backup", era


@pytest.fixture
def restored(noised_backup, tmp_path):
    gateway = edgefl.Gateway(tmp_path / "restored")
    gateway.restore(noised_backup[0], passphrase=PASSPHRASE)
    with closing((store := GatewayStore(gateway.folder)).database):
        yield gateway, store


def hear(store, **recollections):
    """As the gateway's runs would, each of which ends once the folder has changed."""
    while True:
        witnesses = Witnesses(store)
        for name, recollection in recollections.items():
            witnesses.hear(name, recollection)
            witnesses.confirm(name, 0.0)
        witnesses.on_tick(10 * WAIT_FOR_OTHERS_S)
        if not witnesses.changed:
            return witnesses


def test_devices_tell_a_restored_gateway_what_epsilon_it_has_spent(
    restored, noised_backup, tmp_path
):
    (gateway, store), (backup, era) = restored, noised_backup
    told = edgefl.Gateway(tmp_path / "told")
    told.restore(backup, passphrase=PASSPHRASE, last_round=2)
    assert 5 < told.status()["epsilon"] < 8

    first, second = Recollection(era, 1, round=1), Recollection(era, 1, round=1, pending=True)
    assert "1 have answered, 2 needed" in hear(store, a=first, too_old_to_say=None).waiting_for
    assert 0 < gateway.status()["epsilon"] < told.status()["epsilon"]
    assert hear(store, a=first, b=second).waiting_for == ""
    assert gateway.status()["epsilon"] == pytest.approx(told.status()["epsilon"])

    hear(store, c=Recollection(era, 2))  # it has seen a later job, so this one may have ended
    assert gateway.status()["epsilon"] == pytest.approx(8, abs=0.01)
    with pytest.raises(edgefl.EdgeflError, match="is spent"):
        gateway.extend(1)


def test_a_backup_from_before_the_devices_answered_spends_no_epsilon_twice(restored, tmp_path):
    restored[0].backup(tmp_path / "early", passphrase=PASSPHRASE)
    (again := edgefl.Gateway(tmp_path / "again")).restore(tmp_path / "early", passphrase=PASSPHRASE)
    assert again.status()["epsilon"] == pytest.approx(8, abs=0.01)


def test_one_device_can_neither_revoke_another_nor_pass_the_folder_off_as_a_copy(restored):
    _, store = restored
    era, enrolled = store.setup().era, store.enrolled()
    made_up = Retractions(era, 2**60, (fingerprint(enrolled["b"]),), ())
    signed = Identity.generate().signed("retractions", made_up)
    hear(store, a=Recollection(era, 9, 9, release=9, retractions=signed))
    assert (store.setup().era, store.enrolled()) == (era, enrolled)


def test_a_withdrawn_release_that_nothing_replaces_is_not_listed_as_current(restored):
    gateway, store = restored
    signed = signer(store)(1, store.progress().version, ())
    save_releases(store, SaveReleases(Releases(1, current=signed), "current", 0, 1, None))
    setup = store.setup()
    begin_era(store, None)
    assert [note["state"] for note in gateway.status()["releases"]] == ["current"]
    word = setup.root.signed("retractions", Retractions(setup.era, 0, (), (1,)))
    hear(store, a=Recollection(setup.era, 1, release=2, retractions=word))
    status = gateway.status()
    assert status["release"] is None
    assert [note["state"] for note in status["releases"]] == ["refused"]


def test_recorded_hellos_do_not_end_the_wait_for_the_devices(restored, noised_backup):
    witnesses = Witnesses(restored[1])
    for name in "abc":
        witnesses.hear(name, Recollection(noised_backup[1], 1))
    witnesses.on_tick(10 * WAIT_FOR_OTHERS_S)
    assert "0 have answered" in witnesses.waiting_for
