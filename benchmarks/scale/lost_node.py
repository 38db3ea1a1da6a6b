"""The demo on three NATS nodes, of which the gateway's is killed in the middle of a round."""

import time
from contextlib import ExitStack

from edgefl.bench import Figures
from edgefl.bench.reference_jobs import demo_job, fleet_of, follow, last_committed, prepared_data
from edgefl.harness.brokers import Broker
from edgefl.harness.nats_cluster import NatsCluster
from edgefl.simulation.fleet import Fleet
from edgefl.storage.live import MIN_INTERVAL_S

# One device is slow, so that a round stays open with the other updates in its sum.
SETTINGS = "rounds=4 round.quorum=4 simulate.workers=1"
SLOW = "simulate.training_s=[0,0,0,5]"
PATIENCE_S = 600.0


def measure_lost_node() -> Figures:
    """An update counted twice, or not at all, would change the weights."""
    with ExitStack() as stack:

        def fleet_on(url: str, *changes: str) -> Fleet:
            prepared, folder = stack.enter_context(prepared_data(demo_job(SETTINGS, *changes)))
            return fleet_of(prepared, folder / "fleet", url)

        with NatsCluster() as cluster, ExitStack() as running:
            figures = _with_a_kill(fleet := running.push(fleet_on(cluster.url, SLOW)), cluster)
        with Broker("mosquitto") as broker, fleet_on(broker.url) as unbroken:
            unbroken.wait(timeout_s=PATIENCE_S)
        same = {*map(fleet.weights_sha256, fleet.names)} == {unbroken.status()["weights_sha256"]}
    return {"met": same, "same_weights_as_an_unbroken_run": same, **figures}


def _with_a_kill(fleet: Fleet, cluster: NatsCluster) -> Figures:
    fleet.create()
    fleet.start_gateway()
    follow(fleet, lambda: cluster.balancer.taken)
    fleet.start_worker(0)
    follow(fleet, lambda: last_committed(fleet))
    time.sleep(2 * MIN_INTERVAL_S)  # until then the status may show the round before
    follow(fleet, lambda: 0 < len(fleet.status()["awaited"]) < len(fleet.names))
    cluster.nodes[cluster.balancer.taken[0]].kill()
    killed_at = time.monotonic()
    fleet.poll(0)
    interrupted = last_committed(fleet) + 1
    follow(fleet, lambda: last_committed(fleet) >= interrupted)
    delay_s = round(time.monotonic() - killed_at, 1)
    fleet.wait(timeout_s=PATIENCE_S)
    return {
        "killed_in_round": interrupted,
        "seconds_until_its_commit": delay_s,
        "updates_counted": [fleet.records[n]["devices"] for n in range(1, fleet.job.rounds + 1)],
    }
