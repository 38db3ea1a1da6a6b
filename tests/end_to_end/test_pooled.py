from contextlib import closing

from deployment import TINY_JOB, write_rows
from edgefl.harness.benchmarks.pooled.table_pool import TablePool
from edgefl.harness.faults import Faults
from edgefl.harness.faulty_link import FaultyLink
from edgefl.harness.fleet import Fleet
from edgefl.job_file import load_job
from edgefl.methods.pooled.turn import Turn
from edgefl.seeds import derive_seed
from edgefl.transport.address import parse_address
from edgefl.transport.connection import Connection
from edgefl_models.examples import load_examples
from edgefl_models.weights import weights_sha256

POOLED = ("method=pooled-experts", "model.name=moe", "model.experts=6")


def relayed_in_one_process(fleet, data):
    table, rounds = TablePool(fleet.job, fleet.kit.folder, [*data]), fleet.job.rounds
    backbone = table.kit.initial_weights(0)
    for done in range(rounds):
        for name, path in data.items():
            experts, trainer = table.device(name)
            turn = Turn(name, done + 1, experts, lambda: table.pool, lambda: False)
            examples, seed = load_examples(fleet.kit, path), derive_seed(0, name, done + 1)
            backbone = turn.take(trainer, backbone, examples, seed, done / rounds).weights
    return {name: backbone[name] for name in table.kit.shapes} | table.stacked()


def test_over_a_bad_link_a_pool_learns_the_very_bits_of_one_process(tmp_path, broker):
    (tmp_path / "job.toml").write_text(TINY_JOB)
    settings = "rounds=2 train.steps=3 train.bits=32 pooled.backbone=relay pooled.patience_s=200"
    more = ["round.min_devices=2", "simulate.workers=1"]
    job = load_job(tmp_path / "job.toml", [*POOLED, *settings.split(), *more])
    data = {name: write_rows(tmp_path / f"{name}.csv", 60, name) for name in "ab"}
    faults, seen = Faults(lost=0.05, repeated=0.2, reordered=0.1, corrupted=0.03), []
    watch = "edgefl/+/peer/#"
    with (
        closing(Connection(parse_address(broker.url), "", [watch], lambda *got: seen.append(got))),
        FaultyLink(broker.url, faults, 1) as link,
        Fleet(
            tmp_path / "fleet", job, broker.url, data, sample=data["a"], routes={"b": link.url}
        ) as fleet,
    ):
        fleet.wait(timeout_s=240)
    expected = weights_sha256(relayed_in_one_process(fleet, data))
    assert [weights_sha256(model) for model in fleet.final_models()] == [expected] * 2
    assert {tuple(topic.split("/")[3:5]) for topic, _ in seen} == {("a", "b"), ("b", "a")}
    counted = sum(fleet.records[number]["up_bytes"] for number in (1, 2))
    assert 0.6 < counted / sum(len(packet) for _, packet in seen) < 1.5
