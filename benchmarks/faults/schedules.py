"""The rules in memory, under many seeded schedules of faults."""

import statistics
import time
from collections import Counter

from edgefl.bench import Figures
from edgefl.harness.rehearsal import BrokenPromise, rehearse


def measure_schedules(count: int = 10_000, first: int = 0) -> Figures:
    started, broken, recoveries, events = time.process_time(), [], [], 0
    faults: Counter[str] = Counter()
    updates: Counter[str] = Counter()
    for seed in range(first, first + count):
        try:
            ending = rehearse(seed)
        except BrokenPromise as error:
            broken.append(str(error))
            continue
        recoveries.append(ending.recovery_s)
        events += ending.events
        faults += ending.faults
        updates += ending.updates
    return {
        "met": not broken,
        "schedules": count,
        "broken": len(broken),
        "first_broken": broken[:5],
        "events": events,
        "faults": dict(faults),
        "updates": dict(updates),
        "median_s_from_last_fault_to_end": round(statistics.median(recoveries or [0])),
        "most_s_from_last_fault_to_end": round(max(recoveries, default=0)),
        "cpu_s": round(time.process_time() - started),
    }
