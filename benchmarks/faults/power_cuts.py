"""Cuts the power, on paper, after each write that the real programs made in a short job."""

import copy
import hashlib
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from benchmarks.faults.openings import open_device, open_gateway
from benchmarks.faults.site import GATEWAY, open_site, require_program
from benchmarks.faults.system_calls import Call, read_calls, recorder
from benchmarks.faults.volatile_disk import Image, Luck, VolatileDisk, nothing_lost
from edgefl.simulation.fleet import EDGEFL
from edgefl_models.errors import EdgeflError

Opening = Callable[[Path], object]


class Recording(NamedTuple):
    disk: VolatileDisk
    calls: list[Call]
    opening: Opening


def measure_power_cuts(rounds: int = 24) -> dict[str, Any]:
    found = {name: cut_at_each_write(*recording) for name, recording in record(rounds).items()}
    return {"met": not any(part["failures"] for part in found.values()), "rounds": rounds, **found}


def record(rounds: int) -> dict[str, Recording]:
    """From the first `run` to a clean stop: the package's download, rounds, and releases."""
    require_program("strace", "strace")
    with open_site(devices=1) as site:
        site.found(f"rounds={rounds}", f"round.release_every={-(-rounds // 3)}")
        disks = {name: VolatileDisk(site.folder / name) for name in (GATEWAY, *site.data)}
        for name in disks:
            site.start(name, [*recorder(site.folder / f"{name}.trace"), *EDGEFL])
        # Asking for a status would touch the folder behind the recorder's back.
        (device,) = site.data
        site.wait(lambda: f"from round {rounds}\n" in site.running[device].log.read_text())
        for child in site.running.values():
            child.stop(timeout_s=60)
        recordings = {}
        for name, disk in disks.items():
            calls = list(read_calls(site.folder / f"{name}.trace", site.folder / name))
            _check_complete(copy.deepcopy(disk), calls, site.folder / name)
            if name == GATEWAY:
                recordings["gateway"] = Recording(disk, calls, open_gateway)
            else:
                recordings["device"] = Recording(disk, calls, open_device)
        return recordings


def _check_complete(disk: VolatileDisk, calls: list[Call], folder: Path) -> None:
    for call in calls:
        disk.follow(call)
    replayed, real = disk.after_cut(nothing_lost), VolatileDisk(folder).after_cut(nothing_lost)
    if differing := sorted({path for path, _ in replayed.items() ^ real.items()}):
        raise EdgeflError(f"The recorded system calls do not account for {', '.join(differing)}.")


def cut_at_each_write(
    disk: VolatileDisk, calls: Iterable[Call], opening: Opening
) -> dict[str, Any]:
    """The folder must open as it would have after `kill -9` at the same moment.

    Only while SQLite is still writing a transaction may it open at the one before.
    """
    random = Random(0)
    lucks: dict[str, Luck] = {
        "nothing lost": nothing_lost,
        "all unsynced lost": lambda _: False,
        "names kept, data lost": lambda is_name: is_name,
        "data kept, names lost": lambda is_name: not is_name,
        "a random half lost": lambda _: random.random() < 0.5,
    }
    opened = _Openings(opening)
    committed, writer = opened[disk.after_cut(nothing_lost)], None
    writes, commits, failures = 0, 0, []
    for call in filter(disk.follow, calls):
        writes += 1
        if call.name == "pwrite64" and call.paths[0].endswith("-wal"):
            writer = call.thread
        elif call.thread == writer:
            writer = None
        newest = opened[disk.after_cut(nothing_lost)]
        if writer is None and newest != committed:
            committed, commits = newest, commits + 1
        for how, luck in lucks.items():
            state = opened[disk.after_cut(luck)]
            if isinstance(state, Exception) or state not in (committed, newest):
                cause = state if isinstance(state, Exception) else "it opens at another state"
                failures.append(f"write {writes}, {call.name} {call.paths[0]}, {how}: {cause}")
    return {
        "writes": writes,
        "commits": commits,
        "folders_opened": len(opened.states),
        "failures": len(failures),
        "first_failures": failures[:5],
    }


class _Openings:
    """Opens each distinct image once."""

    def __init__(self, opening: Opening) -> None:
        self.states: dict[bytes, object] = {}
        self._opening = opening

    def __getitem__(self, image: Image) -> object:
        key = hashlib.sha256(repr([(p, hash(image[p])) for p in sorted(image)]).encode()).digest()
        if key not in self.states:
            self.states[key] = self._open(image)
        return self.states[key]

    def _open(self, image: Image) -> object:
        with tempfile.TemporaryDirectory(prefix="edgefl-") as name:
            for path, content in sorted(image.items()):
                if content is None:
                    Path(name, path).mkdir(exist_ok=True)
                else:
                    Path(name, path).write_bytes(content)
            try:
                return hashlib.sha256(repr(self._opening(Path(name))).encode()).digest()
            except (EdgeflError, OSError) as error:
                return error
