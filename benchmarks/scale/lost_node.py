"""The demo on three NATS nodes, of which the gateway's is killed in the middle of a round."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from edgefl.bench.reference_jobs import Figures
from edgefl.harness.brokers import Broker
from edgefl.harness.nats_cluster import NatsCluster
from edgefl.simulation.fleet import Fleet
from edgefl.simulation.preparation import prepare
from edgefl.simulation.simulator import simulation_job
from edgefl.storage.live import MIN_INTERVAL_S
from edgefl_models.errors import EdgeflError

# One device is slow, so that a round stays open with the other updates in its sum.
SETTINGS = ("rounds=4", "round.quorum=4", "simulate.workers=1")
SLOW = "simulate.training_s=[0,0,0,5]"
PATIENCE_S = 600.0


def measure_lost_node() -> Figures:
    """An update counted twice, or not at all, would change the weights."""
    with tempfile.TemporaryDirectory(prefix="edgefl-bench-") as name:
        with NatsCluster() as cluster:
            fleet = _fleet(Path(name, "broken"), cluster.url, SLOW)
            try:
                figures = _with_a_kill(fleet, cluster)
            finally:
                fleet.__exit__()
        with Broker("mosquitto") as broker, _fleet(Path(name, "whole"), broker.url) as unbroken:
            unbroken.wait(timeout_s=PATIENCE_S)
        same = {fleet.weights_sha256(device) for device in fleet.names} == {
            unbroken.status()["weights_sha256"]
        }
    return {"met": same, "same_weights_as_an_unbroken_run": same, **figures}


def _fleet(folder: Path, url: str, *settings: str) -> Fleet:
    job = simulation_job(None, None, None, [*SETTINGS, *settings])
    prepared = prepare(job, folder / "data", lambda _: None)
    data = {share.name: share.path for share in prepared.shares}
    return Fleet(folder / "fleet", prepared.job, url, data, sample=prepared.train)


def _with_a_kill(fleet: Fleet, cluster: NatsCluster) -> Figures:
    def wait(condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            fleet.poll()
            if time.monotonic() > deadline:
                raise EdgeflError(f"The fleet is stuck: {fleet.status()['waiting_for']}")

    def committed() -> int:
        return max([0, *(number for number, record in fleet.records.items() if record["devices"])])

    def is_mid_round() -> bool:
        return 0 < len(fleet.status()["awaited"]) < len(fleet.names)

    fleet.found()
    fleet.start_gateway()
    wait(lambda: cluster.balancer.taken)
    fleet.start_worker(0)
    wait(committed)
    time.sleep(2 * MIN_INTERVAL_S)  # until then the status may show the round before
    wait(is_mid_round)
    cluster.nodes[cluster.balancer.taken[0]].kill()
    killed_at = time.monotonic()
    fleet.poll(0)
    interrupted = committed() + 1
    wait(lambda: committed() >= interrupted)
    delay_s = round(time.monotonic() - killed_at, 1)
    fleet.wait(timeout_s=PATIENCE_S)
    return {
        "killed_in_round": interrupted,
        "seconds_until_its_commit": delay_s,
        "updates_counted": [fleet.records[n]["devices"] for n in range(1, fleet.job.rounds + 1)],
    }
