"""Kills a host in the middle of another device's step."""

import re
import threading
from contextlib import closing
from pathlib import Path

from benchmarks.site import Site, running_pool
from edgefl.bench import Figures
from edgefl.transport.address import parse_address
from edgefl.transport.connection import Connection
from edgefl.wire import topics
from edgefl.wire.envelope import parse
from edgefl_models.serving import Predictor

DEVICES, ROUNDS = 4, 6
JOB = f"rounds={ROUNDS} train.steps=4 model.width=64 model.layers=2 model.experts=16"
# Only hidden states and gradients are this large.
TENSOR_BYTES = 4000


def measure_kills(data_dir: Path | None) -> Figures:
    gone, back = (_run(data_dir, returns=returns) for returns in (False, True))
    return {
        "met": (gone["finished"], back["finished"]) == (DEVICES - 1, DEVICES)
        and (gone["turns"][-1], back["turns"][-1]) == (DEVICES - 1, DEVICES)
        and min(gone["steps_cut"], back["steps_cut"]) > 0,
        "gone_for_good": gone,
        "restarted": back,
    }


def _run(data_dir: Path | None, *, returns: bool) -> Figures:
    with running_pool(DEVICES, data_dir, JOB) as (site, test):
        victim = [*site.data][-1]
        site.wait_for_round(1)
        _kill_mid_step(site, victim)
        if returns:
            site.wait_for_round(2)
            site.start(victim)
        site.wait(lambda: site.status()["done"], every_s=2)
        alive = [name for name in site.data if name in site.running]
        bundles = list(filter(None, (site.status(name)["bundle"] for name in alive)))
        logs = "".join(site.running[name].log.read_text() for name in alive)
        cut = re.findall(f"a host failed in step .*{victim}: it did not answer", logs)
        return {
            "finished": len(bundles),
            "steps_cut": len(cut),
            "turns": [record["devices"] for record in site.status()["history"]],
            "losses": [Predictor(b, threads=1).score_file(test).value for b in bundles],
            "data": site.source,
        }


def _kill_mid_step(site: Site, victim: str) -> None:
    """As it answers another device with a tensor."""
    answered = threading.Event()

    def on_packet(topic: str, packet: bytes) -> None:
        if len(packet) > TENSOR_BYTES and parse(packet).header.kind == "reply":
            answered.set()

    first, fleet = next(iter(site.data)), site.status()["fleet"]
    watched = [topics.peer(fleet, victim, first)]
    with closing(Connection(parse_address(site.broker.url), "", watched, on_packet)):
        site.wait(answered.is_set, every_s=0.001)
        site.running.pop(victim).kill()
