"""Whether secure aggregation is exact, what it costs a job, and how that grows with the fleet."""

import math
import random
from statistics import fmean, median

import numpy as np

from benchmarks.faults.schedules import measure_schedules
from benchmarks.privacy.in_process_sum import PHASES, InProcessSum
from edgefl.bench import Figures
from edgefl.bench.reference_jobs import UNMASKED, demo_job, main_figures, reported
from edgefl.harness.rehearsal.play import FIRST_SECURE_SEED
from edgefl.privacy.secure_aggregation.records import Phase

LOST_SHARE = 0.3
SIZES = (100, 300)
VALUES = 30_000
RUNS = 3
MAX_TIME_RATIO = 1.3
MAX_OVERHEAD_BYTES = 25_000


def _is_exact(table: InProcessSum, phase: Phase, seed: int) -> bool:
    lost = random.Random(seed).sample(table.present, int(LOST_SHARE * len(table.present)))
    total = table.run({phase: lost})
    return total is not None and np.array_equal(total, table.plain_sum)


def measure_dropouts() -> Figures:
    """Each phase loses 30% of the devices. Then it loses all but two, with a threshold of 3."""
    trials = [(size, phase, seed) for size in (4, 10, 30) for phase in PHASES for seed in range(3)]
    trials += [(100, phase, 0) for phase in PHASES]  # not all neighbours
    exact = [
        _is_exact(InProcessSum(size, 1000, seed=seed), phase, seed) for size, phase, seed in trials
    ]
    too_few = [(InProcessSum(size, 1000), phase) for size in (3, 10) for phase in PHASES[:3]]
    sums = sum(table.run({phase: table.present[2:]}) is not None for table, phase in too_few)
    schedules = measure_schedules(500, FIRST_SECURE_SEED)
    return {
        "met": all(exact) and not sums and schedules["met"],
        "trials": len(exact),
        "exact": sum(exact),
        "trials_below_threshold": len(too_few),
        "sums_below_threshold": sums,
        "fault_schedules": schedules,
    }


def measure_time() -> Figures:
    """The demo, masked and with the same codec unmasked, in turns. Both must give the same bits."""
    jobs = {"masked": demo_job(), "unmasked": demo_job(UNMASKED, "exchange.codec=shared")}
    runs = [{name: reported(job) for name, job in jobs.items()} for _ in range(RUNS)]
    seconds = {name: median(run[name]["seconds"] for run in runs) for name in jobs}
    rounds_s = {
        name: median(sum(each["seconds"] for each in run[name]["rounds"][1:]) for run in runs)
        for name in jobs
    }
    hashes = {report["weights_sha256"] for run in runs for report in run.values()}
    time_ratio = seconds["masked"] / seconds["unmasked"]
    return {
        "met": time_ratio <= MAX_TIME_RATIO and len(hashes) == 1,
        "time_ratio": time_ratio,
        "time_ratio_of_later_rounds": rounds_s["masked"] / rounds_s["unmasked"],
        "same_bits": len(hashes) == 1,
        "seconds": seconds,
    }


def measure_overhead() -> Figures:
    """What masks add to a round of one of 100 devices, both ways, in real fleets of the demo."""
    fleet = f"rounds=3 train.steps=1 simulate.devices={SIZES[0]} simulate.partition=iid"
    masked, unmasked = (
        reported(demo_job(fleet, privacy))["rounds"]
        for privacy in ("", f"{UNMASKED} exchange.codec=shared")
    )
    # The first round has its own keys and the second's, and the last round has none.
    added = [
        sum(ours[way] - theirs[way] for way in ("up_bytes", "down_bytes"))
        for ours, theirs in zip(masked, unmasked, strict=True)
    ]
    overhead = max(added[1], fmean(added))
    return {"met": overhead <= MAX_OVERHEAD_BYTES, "overhead_bytes": overhead, "by_round": added}


def measure_masked_schedules() -> Figures:
    return measure_schedules(first=FIRST_SECURE_SEED)


def measure_growth() -> Figures:
    """Bytes are from a real fleet's round of the demo. Time is one device's CPU, in memory."""
    small, large = found = [_at_size(size) for size in SIZES]
    ratios = {f"{key}_ratio": large[key] / small[key] for key in ("bytes", "device_s")}
    limit = math.log(SIZES[1]) / math.log(SIZES[0])
    met = max(ratios.values()) <= limit and all(each["exact_with_30%_lost"] for each in found)
    return {"met": met, **ratios, "logarithm_ratio": limit, "fleets": found}


def _at_size(size: int) -> Figures:
    settings = f"rounds=1 simulate.devices={size} simulate.partition=iid"
    figures = main_figures(demo_job(settings, "train.steps=1"), f"secure aggregation of {size}")
    table = InProcessSum(size, VALUES)
    exact = _is_exact(table, "update", seed=0)
    return {
        "devices": size,
        "bytes": figures["up_bytes"] + figures["down_bytes"],
        "device_s": median(table.seconds[name] for name in table.present),
        "exact_with_30%_lost": exact,
    }
