"""The same job twice: unbroken, and with its processes killed at random moments."""

import math
import time
from collections import Counter
from random import Random
from typing import Any

from benchmarks.faults.site import GATEWAY, Site, open_site

DEVICES = 3
ROUNDS_PER_KILL = 3
BROKER = "broker"


def measure_kills(kills: int = 100) -> dict[str, Any]:
    rounds = ROUNDS_PER_KILL * kills
    settings = f"rounds={rounds}", "round.release_every=3"
    with open_site(DEVICES) as site:
        site.found(*settings)
        site.start_all()
        site.wait(lambda: site.round >= 1)
        started = time.monotonic()
        site.wait(lambda: site.round >= rounds)
        round_s = (time.monotonic() - started) / (rounds - 1)
        unbroken = site.status(GATEWAY)["weights_sha256"]
    with open_site(DEVICES) as site:
        site.found(*settings)
        site.start_all()
        killed = _kill_at_random(site, kills, rounds, round_s)
        site.wait(lambda: site.round >= rounds)
        site.wait_until_served()
        hashes = {name: site.status(name)["weights_sha256"] for name in site.running}
    return {
        "met": killed.total() == kills and set(hashes.values()) == {unbroken},
        "rounds": rounds,
        "kills_before_the_last_round": dict(killed),
        "unbroken_weights_sha256": unbroken,
        "weights_sha256": hashes,
    }


def _kill_at_random(site: Site, kills: int, rounds: int, round_s: float) -> Counter[str]:
    random = Random(0)
    killed: Counter[str] = Counter()
    while killed.total() < kills and site.round < rounds:
        if killed and random.random() < 0.25:
            # Into the recovery from the last kill, but not far past it.
            _wait_for_commit(site, rounds, at_most_s=random.uniform(0, 3))
        else:
            _wait_for_commit(site, rounds, at_most_s=math.inf)
            time.sleep(random.uniform(0, round_s))
        victim = random.choice((GATEWAY, BROKER, random.choice([*site.data])))
        if site.round >= rounds:
            break
        if victim == BROKER:
            site.broker.kill()
            site.broker.start()
        else:
            site.start(victim)
        killed["device" if victim in site.data else victim] += 1
    return killed


def _wait_for_commit(site: Site, rounds: int, at_most_s: float) -> None:
    end, goal = time.monotonic() + at_most_s, min(site.round + 1, rounds)
    site.wait(lambda: site.round >= goal or time.monotonic() > end, every_s=0.003)
