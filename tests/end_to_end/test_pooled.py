from contextlib import closing

import pytest

from bad_link import fleet_over_a_bad_link
from deployment import TINY_JOB, Deployment, fail, succeed, wait_for, write_rows
from edgefl.job.file import load_job
from edgefl.methods.pooled_experts.in_process import InProcessPool
from edgefl.methods.pooled_experts.turn import Turn
from edgefl.seeds import derive_seed
from edgefl.transport.address import parse_address
from edgefl.transport.connection import Connection
from edgefl_models import Predictor
from edgefl_models.package import load_examples
from edgefl_models.weights import weights_sha256
from ports import first_of_two_free_ports

POOLED = ("method=pooled-experts", "model.name=moe", "model.experts=6")


def relayed_in_one_process(fleet, data):
    table, rounds = InProcessPool(fleet.job, fleet.package.folder, [*data]), fleet.job.rounds
    backbone = table.package.initial_weights(0)
    for done in range(rounds):
        for name, path in data.items():
            experts, trainer = table.device(name)
            turn = Turn(name, done + 1, experts, lambda: table.pool, lambda: False)
            examples, seed = load_examples(fleet.package, path), derive_seed(0, name, done + 1)
            backbone = turn.take(trainer, backbone, examples, seed, done / rounds).weights
    return {name: backbone[name] for name in table.package.shapes} | table.stacked()


def test_over_a_bad_link_a_pool_learns_the_very_bits_of_one_process(tmp_path, broker):
    (tmp_path / "job.toml").write_text(TINY_JOB)
    settings = "rounds=2 train.steps=3 train.bits=32 pooled.backbone=relay pooled.patience_s=200"
    more = ["round.min_devices=2", "simulate.workers=1"]
    job = load_job(tmp_path / "job.toml", [*POOLED, *settings.split(), *more])
    data = {name: write_rows(tmp_path / f"{name}.csv", 60, name) for name in "ab"}
    with fleet_over_a_bad_link(tmp_path, job, broker, data, "edgefl/+/peer/#") as (fleet, seen):
        fleet.wait(timeout_s=240)
    expected = weights_sha256(relayed_in_one_process(fleet, data))
    assert [weights_sha256(model) for model in fleet.final_models()] == [expected] * 2
    assert {tuple(topic.split("/")[3:5]) for topic, _ in seen} == {("a", "b"), ("b", "a")}
    counted = sum(fleet.records[number]["up_bytes"] for number in (1, 2))
    assert 0.6 < counted / sum(len(packet) for _, packet in seen) < 1.5


@pytest.fixture
def secured(tmp_path, broker_kind):
    """A gateway on the Mosquitto that `init` configures, with its rules on topics."""
    port = first_of_two_free_ports()
    with Deployment(tmp_path, f"mqtts://localhost:{port}") as fleet:
        settings = "round.min_devices=2", "pooled.patience_s=6", "train.steps=20"
        fleet.init(*POOLED, *settings, options=["--mosquitto"])
        fleet.start_mosquitto()
        fleet.start_gateway()
        yield fleet


def is_done(status, last_round):
    return status["done"] and status["round"] == last_round


@pytest.mark.slow
@pytest.mark.parametrize("broker_kind", ["mosquitto"], indirect=True)
def test_a_pool_outlives_a_host_takes_it_back_and_exports_only_with_consent(secured, rows_file):
    fleet, answers = secured, []
    fleet.grants = ("activations",)
    for name, token in zip("ab", fleet.invite("a", "b").split(), strict=True):
        (fleet.folder / f"{name}.token").write_text(token)
    authority = (fleet.gateway / "mosquitto/ca.pem").read_text()
    address = parse_address(fleet.broker_url, authority)._replace(
        certificate=str(fleet.gateway / "tls.pem")
    )
    with closing(Connection(address, "", ["edgefl/+/peer/b/a/m"], lambda *got: answers.append(1))):
        first = fleet.start_device("a", "--token-file", fleet.folder / "a.token", "--share-experts")
        host = fleet.start_device("b", "--token-file", fleet.folder / "b.token")
        wait_for(lambda: len(answers) > 10)
        host.kill()
    wait_for(lambda: fleet.status("a")["done"])
    assert "routes around the 3 experts of b" in (fleet.folder / "a.log").read_text()
    assert Predictor(fleet.status("a")["bundle"]).score_file(rows_file).value > 0.9

    host = fleet.start_device("b")
    wait_for(lambda: fleet.status("b")["done"])
    succeed("gateway", "pause", fleet.gateway)  # until the host is ready for its turn
    succeed("gateway", "extend", fleet.gateway, 1)
    wait_for(
        lambda: all(fleet.status(name)["rows"] and not fleet.status(name)["done"] for name in "ab")
    )
    succeed("gateway", "resume", fleet.gateway)
    for last in (4, 5, 6, 7, 8, 9):  # a restarted gateway may open a round before it has heard both
        wait_for(lambda last=last: all(is_done(fleet.status(name), last) for name in "ab"))
        if fleet.status()["history"][-1]["devices"] == 2:
            break
        succeed("gateway", "extend", fleet.gateway, 1)
    assert fleet.status()["hosted_experts"] == {"a": 3, "b": 3}
    assert fleet.status("a")["release_round"] < fleet.status("b")["release_round"] == last
    assert "b: its owner does not share" in fleet.status("a")["problem"]

    host.stop(), first.stop()
    wait_for(lambda: fleet.state_of("b") == "stopped")
    assert "3 expert(s) of b are out of reach" in fleet.status()["method_summary"][-1]
    assert "edgefl device allow DIR model" in fleet.status("a")["problem"]
    succeed("device", "allow", fleet.device("b"), "model")
    fleet.start_device("b", trains=False)
    wait_for(lambda: fleet.state_of("b") == "idle")
    assert f"round {last}" in succeed(
        "device", "collect", fleet.device("a"), fleet.folder / "model"
    )
    assert Predictor(fleet.folder / "model").score_file(rows_file).value > 0.9
    assert "holds no model" in fail("gateway", "export", fleet.gateway, fleet.folder / "other")
