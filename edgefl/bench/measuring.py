"""Time and memory, of other processes or of a function in a process of its own."""

import json
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from edgefl.bench import Figures
from edgefl_models.errors import EdgeflError

THREADS = 1

_MB_PER_KIBIBYTE = 1024 / 1e6
_MAPPING = re.compile(
    r"^\S+-\S+ \S+ (\S+ \S+ \d+).*?^Rss:\s+(\d+).*?^Anonymous:\s+(\d+)", re.M | re.S
)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="edgefl-bench-") as name:
        yield Path(name).resolve()


def logged(title: str, figures: Figures) -> Figures:
    """Shows a part's figures as they come, as a benchmark may take an hour."""
    print(f"{title}: {figures}", file=sys.stderr, flush=True)
    return figures


def process_stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat, from the state on."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def cpu_seconds(pid: int) -> float:
    user, system = process_stat(pid)[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def memory_bytes(pid: int, field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(kibibytes)


def peak_mb(pid: int) -> float:
    # getrusage would count the memory of the parent too.
    return memory_bytes(pid, "VmHWM") / 1e6


def resident_mb(pids: Iterable[int]) -> float:
    """The sum of their PSS, were they alone on a board: a file's pages count once.

    PSS itself would read too low here, as the gateway and the trainer share their libraries.
    """
    own = 0
    shared: Counter[str] = Counter()
    for pid in pids:
        mapped: Counter[str] = Counter()
        for place, resident, anonymous in _MAPPING.findall(Path(f"/proc/{pid}/smaps").read_text()):
            own += int(anonymous)
            mapped[place] += int(resident) - int(anonymous)
        shared |= mapped
    return (own + shared.total()) * _MB_PER_KIBIBYTE


def run_apart(function: str, folder: Path) -> Figures:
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
        "peak_mb": peak_mb(os.getpid()),
    }


if __name__ == "__main__":
    print(json.dumps(pkgutil.resolve_name(sys.argv[1])(Path(sys.argv[2]))))
