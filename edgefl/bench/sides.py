"""Runs one side of a comparison in a process of its own, so that its memory is its own."""

import json
import os
import pkgutil
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from edgefl_models.errors import EdgeflError

THREADS = 1

Figures = dict[str, Any]


def run_side(function: str, folder: Path) -> Figures:
    """Calls "module:function" with the folder, which holds its inputs."""
    environment = {**os.environ, "OMP_NUM_THREADS": str(THREADS), "TOKENIZERS_PARALLELISM": "false"}
    command = [sys.executable, "-m", __name__, function, str(folder)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise EdgeflError(f"The benchmark failed in {function}: {cause}")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def time_passes(one_pass: Callable[[], object], items: int, passes: int) -> Figures:
    """The best pass, after one to warm up. CPU time is what other programs disturb least."""
    one_pass()
    wall, cpu = [], []
    for _ in range(passes):
        started, used = time.perf_counter(), time.process_time()
        one_pass()
        wall.append(time.perf_counter() - started)
        cpu.append(time.process_time() - used)
    return {
        "per_second": items / min(wall),
        "per_cpu_second": items / min(cpu),
        "peak_mb": _peak_mb(),
    }


def _peak_mb() -> float:
    # getrusage would count the memory of the parent too.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def compare(ours: Figures, theirs: Figures) -> Figures:
    return {
        "speed_ratio": ours["per_second"] / theirs["per_second"],
        "cpu_speed_ratio": ours["per_cpu_second"] / theirs["per_cpu_second"],
        "memory_ratio": ours["peak_mb"] / theirs["peak_mb"],
        "ours": ours,
        "theirs": theirs,
    }


if __name__ == "__main__":
    print(json.dumps(pkgutil.resolve_name(sys.argv[1])(Path(sys.argv[2]))))
