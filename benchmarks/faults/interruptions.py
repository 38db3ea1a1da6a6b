"""Jobs whose processes are killed, or whose link is cut, while they run."""

import math
import time
from collections import Counter
from functools import partial
from itertools import product
from random import Random

from benchmarks.site import GATEWAY, Site, digits_site
from edgefl.bench import Figures
from edgefl.harness.brokers import Broker
from edgefl.harness.faults import Faults
from edgefl.harness.faulty_lane import Traffic
from edgefl.harness.faulty_link import FaultyLink

DEVICES = 3
ROUNDS_PER_KILL = 3
BROKER = "broker"

CUTS = 5
MAX_EXTRA = 0.1
SLOW = Faults(bytes_per_s=2_000_000, delay_s=0.01)
FIVE_MILLION_WEIGHTS = "model.width=320 model.layers=4"


def measure_kills(kills: int = 100) -> Figures:
    """The same job twice: unbroken, and with its processes killed at random moments."""
    rounds = ROUNDS_PER_KILL * kills
    job = f"rounds={rounds} round.release_every=3"
    with digits_site(DEVICES, job) as site:
        site.start_all()
        site.wait_for_round(1)
        started = time.monotonic()
        site.wait_for_round(rounds)
        round_s = (time.monotonic() - started) / (rounds - 1)
        unbroken = site.status()["weights_sha256"]
    with digits_site(DEVICES, job) as site:
        site.start_all()
        killed = _kill_at_random(site, kills, rounds, round_s)
        site.wait_for_round(rounds)
        hashes = site.served_hashes()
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


def measure_transfer() -> Figures:
    """A 20 MB update and step, each cut five times. All MQTT bytes count, start-up included."""
    job = f"rounds=1 exchange.codec=none train.steps=1 train.batch=2 {FIVE_MILLION_WEIGHTS}"
    broker = Broker("mosquitto")
    with (
        FaultyLink(broker.url, SLOW) as link,
        digits_site(1, job, broker, link.url) as site,
    ):
        size = 4 * site.package.trainable_parameters
        site.start_all()
        for traffic, cut in product((link.up, link.down), range(1, CUTS + 1)):
            site.wait(partial(_has_carried, traffic, size * cut / (CUTS + 1)))
            link.cut()
            link.restore()
        same = len(set(site.served_hashes().values())) == 1
        extra = {"up": link.up.wire_bytes / size - 1, "down": link.down.wire_bytes / size - 1}
    return {
        "met": same and max(extra.values()) <= MAX_EXTRA,
        "message_bytes": size,
        "cuts_each_way": CUTS,
        "extra_share": {way: round(share, 4) for way, share in extra.items()},
    }


def _has_carried(traffic: Traffic, amount: float) -> bool:
    return traffic.wire_bytes >= amount
