"""A gateway on three real NATS nodes, with the devices of the load test."""

import signal
from random import Random

import numpy as np
import pytest

from benchmarks.scale.replay import ROWS
from benchmarks.scale.replayed_fleet import ReplayedFleet
from deployment import TINY_JOB, UNMASKED, wait_for, write_rows
from edgefl.harness.nats_cluster import NatsCluster
from edgefl.job.file import load_job
from edgefl.methods import method_of
from edgefl.rounds.open_round import Opening
from edgefl.rounds.plain_round import PlainRound
from edgefl.rounds.roster import Remembered, Roster
from edgefl.storage.live import read_live
from edgefl.wire.messages import Call, Update, Version
from edgefl_gateway.live_view import LiveFleet
from edgefl_gateway.status import status_of
from edgefl_models.weights import weights_sha256


def with_each_counted_once(job, strategy, payloads):
    weights, memory, any_base = strategy.first_weights(), {}, Version(0, bytes(32))
    roster = Roster({"any": Remembered(ROWS)}, 0, Random(0))
    for _ in range(job.rounds):
        current = PlainRound(Opening(job, strategy, Call(any_base, b""), {}, roster, 0))
        for number, payload in enumerate(payloads):
            current.hold(str(number), Update(b"", any_base, ROWS, None, payload))
        step, memory = strategy.gateway.step(current.mean(), memory, b"")
        weights = strategy.apply(weights, step)
    return weights_sha256(weights).hex()


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("broker_kind", ["nats"], indirect=True)
def test_job_ends_and_no_update_counts_twice_when_a_node_is_killed_mid_round(tmp_path, broker_kind):
    (tmp_path / "job.toml").write_text(TINY_JOB)
    job = load_job(tmp_path / "job.toml", [UNMASKED, "rounds=20", "simulate.workers=2"])
    recordings, draw = [tmp_path / f"update-{n}" for n in range(4)], np.random.default_rng(0)
    sample = write_rows(tmp_path / "sample.csv", 60, seed=0)
    with NatsCluster() as cluster:
        fleet = ReplayedFleet(tmp_path / "fleet", job, cluster.url, recordings, sample)
        try:
            fleet.create()
            strategy, folder = method_of(job).strategy(fleet.package), fleet.gateway_folder
            for file in recordings:
                update = {
                    n: draw.standard_normal(s, np.float32) for n, s in strategy.shapes.items()
                }
                file.write_bytes(strategy.up.encode({n: t / 1000 for n, t in update.items()}, b""))
            fleet.start_gateway()
            wait_for(lambda: cluster.balancer.taken)
            fleet.start_replaying()
            wait_for(lambda: any(record["devices"] for record in fleet.poll(0)))
            fleet.workers[1].process.send_signal(signal.SIGSTOP)
            stopped = {"device-1", "device-3"}
            wait_for(lambda: set() < set(read_live(folder, LiveFleet).awaited) <= stopped)
            cluster.nodes[cluster.balancer.taken[0]].kill()
            fleet.workers[1].process.send_signal(signal.SIGCONT)
            wait_for(lambda: status_of(folder)["done"], timeout_s=400)
        finally:
            fleet.__exit__()
    status, payloads = status_of(folder), [file.read_bytes() for file in recordings]
    assert [record["devices"] for record in status["history"]] == [4] * 20
    assert status["weights_sha256"] == with_each_counted_once(job, strategy, payloads)
