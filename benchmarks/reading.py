"""Time and memory to read a long sensor log."""

import csv
import os
import time
from collections import deque
from pathlib import Path

import numpy as np

from edgefl.bench.measuring import memory_bytes, run_apart, scratch_folder
from edgefl_models.data import read_table

_AXES = ("acc_x", "acc_y", "acc_z", "gyro_x", "gyro_y", "gyro_z")
_LABELS = ("walking", "sitting", "upstairs", "jogging")
_RECORDING_ROWS = 5000


def write_log(path: Path, rows: int) -> None:
    """Rows like MotionSense's: six readings to three decimals, a label and a recording."""
    readings = np.random.default_rng(0).normal(size=(_RECORDING_ROWS, len(_AXES)))
    lines = [",".join(f"{value:.3f}" for value in row) + "\n" for row in readings]
    with path.open("w", encoding="utf-8") as log:
        log.write(",".join(("recording", "label", *_AXES)) + "\n")
        for recording, start in enumerate(range(0, rows, _RECORDING_ROWS)):
            prefix = f"r{recording:04},{_LABELS[recording % len(_LABELS)]},"
            log.writelines(prefix + line for line in lines[: rows - start])


def _read(path: Path) -> dict[str, float]:
    start = time.process_time()
    table = read_table(path, text=("recording", "label"), numbers=_AXES)
    seconds = time.process_time() - start
    peak_bytes = memory_bytes(os.getpid(), "VmHWM")
    start = time.process_time()
    with path.open(encoding="utf-8", newline="") as log:
        deque(csv.reader(log), maxlen=0)
    return {
        "rows": table.rows,
        "file_bytes": path.stat().st_size,
        "peak_bytes": peak_bytes,
        "cpu_seconds": seconds,
        "csv_scan_cpu_seconds": time.process_time() - start,
    }


def _measure(rows: int) -> dict[str, float]:
    with scratch_folder() as folder:
        write_log(path := folder / "log.csv", rows)
        return run_apart(f"{__name__}:_read", path)


def measure_reading(rows: int = 10_000_000) -> dict[str, object]:
    """`growth` is the time a row takes at full length over that at a tenth: 1 is linear."""
    tenth, full = _measure(rows // 10), _measure(rows)
    return {
        "growth": full["cpu_seconds"] / full["rows"] / (tenth["cpu_seconds"] / tenth["rows"]),
        "peak_memory_over_file_size": full["peak_bytes"] / full["file_bytes"],
        "time_over_csv_scan": full["cpu_seconds"] / full["csv_scan_cpu_seconds"],
        "full": full,
        "tenth": tenth,
    }
