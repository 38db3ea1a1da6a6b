"""Memory, open files and disk at round 100 and at round 1,000."""

from contextlib import suppress
from pathlib import Path

from benchmarks.site import Site, digits_site
from edgefl.bench import Figures
from edgefl.bench.measuring import memory_bytes

# Use rises and falls with checkpoints and releases, so it is watched over some rounds.
WINDOW = 40
MAX_GROWTH = 1.1


def measure_endurance(early: int = 100, late: int = 1000, devices: int = 2) -> Figures:
    with digits_site(devices, f"rounds={2 * late} train.steps=1") as site:
        site.start_all()
        before, after = _peaks(site, early), _peaks(site, late)
    growth = {key: round(after[key] / before[key], 3) for key in before}
    return {
        "met": max(growth.values()) <= MAX_GROWTH,
        "growth": growth,
        f"round_{early}": before,
        f"round_{late}": after,
    }


def _peaks(site: Site, last_round: int) -> dict[str, int]:
    peaks: dict[str, int] = {}

    def sampled_enough() -> bool:
        for name, child in site.running.items():
            for what, amount in _use(child.process.pid, site.folder / name).items():
                # Files are opened for a moment all the time; only a leak raises the least.
                pick, key = min if what == "open_files" else max, f"{name} {what}"
                peaks[key] = pick(amount, peaks.get(key, amount))
        return site.round >= last_round

    site.wait(lambda: site.round >= last_round - WINDOW, every_s=0.05)
    site.wait(sampled_enough, every_s=0.01)
    return peaks


def _use(pid: int, folder: Path) -> dict[str, int]:
    sizes = {}
    with suppress(FileNotFoundError):  # pruned meanwhile
        for path in folder.rglob("*"):
            found = path.stat()
            sizes[found.st_ino] = found.st_size
    return {
        "memory_bytes": memory_bytes(pid, "VmRSS"),
        "open_files": len(list(Path(f"/proc/{pid}/fd").iterdir())),
        "disk_bytes": sum(sizes.values()),
    }
