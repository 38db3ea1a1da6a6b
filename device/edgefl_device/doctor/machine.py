"""Checks of the board itself."""

import os
import platform
import re
import shutil
import sys
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal

from edgefl_device.doctor.finding import Finding

# What an edgefl process takes before the model counts.
MIN_MB_TO_SERVE = 150
MIN_MB_TO_TRAIN = 450
MIN_DISK_MB = 50
LOW_DISK_MB = 500
# No correct clock reads earlier, as this file is younger.
EARLIEST = datetime(2025, 1, 1, tzinfo=timezone.utc)
SET_THE_CLOCK = (
    "Set the clock: `sudo timedatectl set-ntp true`, or `sudo date -s` without a time server. "
    "A board without a clock battery needs a time server, or the package fake-hwclock."
)

_INTEGER_INSTRUCTIONS = ("avx2", "avx_vnni", "avx512_vnni", "asimd", "asimddp", "i8mm")


def check_cpu() -> Finding:
    words = Path("/proc/cpuinfo").read_text().split()
    features = ", ".join(name for name in _INTEGER_INSTRUCTIONS if name in words)
    detail = f"{platform.machine()}, {os.cpu_count()} cores, {features or 'no vector instructions'}"
    if sys.maxsize < 2**32:
        fix = "Install a 64-bit system: torch and ONNX Runtime have no 32-bit builds."
        return Finding("cpu", "failed", f"{detail}, with a 32-bit Python", fix)
    return Finding("cpu", "ok", detail)


def check_memory(trains: bool) -> Finding:
    kibibytes = dict(re.findall(r"(\w+):\s+(\d+)", Path("/proc/meminfo").read_text()))
    total, free = (int(kibibytes[name]) * 1024 // 10**6 for name in ("MemTotal", "MemAvailable"))
    needed, work = (MIN_MB_TO_TRAIN, "training") if trains else (MIN_MB_TO_SERVE, "serving")
    detail = f"{free:,} MB free of {total:,}"
    if free >= needed:
        return Finding("memory", "ok", detail)
    detail += f"; {work} needs about {needed}"
    if total < needed:
        fix = "Use a board with more memory" + (", or only serve on this one." if trains else ".")
        return Finding("memory", "failed", detail, fix)
    return Finding("memory", "warning", detail, "Unless edgefl is using it, stop other programs.")


def check_disk(folder: Path) -> Finding:
    place = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(place).free // 10**6
    detail = f"{free:,} MB free in {place}"
    if not os.access(place, os.W_OK):
        fix = "Run as the user who owns the folder, on a disk that is mounted for writing."
        return Finding("disk", "failed", f"{place} cannot be written", fix)
    if free < LOW_DISK_MB:
        state: Literal["failed", "warning"] = "failed" if free < MIN_DISK_MB else "warning"
        return Finding("disk", state, detail, "Free some space, or use a larger card.")
    return Finding("disk", "ok", detail)


def check_clock(now: datetime) -> Finding:
    detail = f"{now:%Y-%m-%d %H:%M} UTC"
    if now < EARLIEST:
        detail += " is in the past. Rounds do not mind, but TLS does"
        return Finding("clock", "warning", detail, SET_THE_CLOCK)
    return Finding("clock", "ok", detail)
