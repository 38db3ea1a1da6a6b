"""The memory of running processes, from /proc."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

_MB_PER_KIBIBYTE = 1024 / 1e6
_MAPPING = re.compile(
    r"^\S+-\S+ \S+ (\S+ \S+ \d+).*?^Rss:\s+(\d+).*?^Anonymous:\s+(\d+)", re.M | re.S
)


def peak_mb(pid: int) -> float:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * _MB_PER_KIBIBYTE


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
