"""Cuts the power, on paper, after each write that the real programs made in a short job."""

import copy
import hashlib
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from random import Random
from typing import NamedTuple

from benchmarks.faults.volatile_disk import (
    Image,
    Luck,
    SystemCall,
    VolatileDisk,
    nothing_lost,
    read_calls,
    recorder,
)
from benchmarks.site import GATEWAY, digits_site, require_program
from edgefl.bench import Figures
from edgefl.bench.measuring import scratch_folder
from edgefl.methods import method_of
from edgefl.simulation.fleet import EDGEFL
from edgefl.uplink.membership import job_in
from edgefl_device.store import DeviceStore
from edgefl_gateway.store import GatewayStore
from edgefl_models.errors import EdgeflError
from edgefl_models.package import ModelPackage
from edgefl_models.weights import weights_sha256

Opening = Callable[[Path], object]


class Recording(NamedTuple):
    """A program's folder as it began, its system calls, and how to open that folder."""

    disk: VolatileDisk
    calls: list[SystemCall]
    opening: Opening


def measure_power_cuts(rounds: int = 24) -> Figures:
    found = {name: cut_at_each_write(*recording) for name, recording in record(rounds).items()}
    return {"met": not any(part["failures"] for part in found.values()), "rounds": rounds, **found}


def record(rounds: int) -> dict[str, Recording]:
    """From the first `run` to a clean stop: the package's download, rounds, and releases."""
    require_program("strace", "strace")
    with digits_site(1, f"rounds={rounds} round.release_every={-(-rounds // 3)}") as site:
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
            title, opening = (
                ("gateway", open_gateway) if name == GATEWAY else ("device", open_device)
            )
            recordings[title] = Recording(disk, calls, opening)
        return recordings


def _check_complete(disk: VolatileDisk, calls: list[SystemCall], folder: Path) -> None:
    for call in calls:
        disk.follow(call)
    replayed, real = disk.after_cut(nothing_lost), VolatileDisk(folder).after_cut(nothing_lost)
    if differing := sorted({path for path, _ in replayed.items() ^ real.items()}):
        raise EdgeflError(f"The recorded system calls do not account for {', '.join(differing)}.")


def cut_at_each_write(disk: VolatileDisk, calls: Iterable[SystemCall], opening: Opening) -> Figures:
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
    states: dict[int, object] = {}

    def state_after_cut(luck: Luck) -> object:
        image = disk.after_cut(luck)
        if (key := hash(frozenset(image.items()))) not in states:
            states[key] = _open(image, opening)
        return states[key]

    committed, writer = state_after_cut(nothing_lost), None
    writes, commits, failures = 0, 0, []
    for call in filter(disk.follow, calls):
        writes += 1
        if call.name == "pwrite64" and call.paths[0].endswith("-wal"):
            writer = call.thread
        elif call.thread == writer:
            writer = None
        newest = state_after_cut(nothing_lost)
        if writer is None and newest != committed:
            committed, commits = newest, commits + 1
        for how, luck in lucks.items():
            state = state_after_cut(luck)
            if isinstance(state, Exception) or state not in (committed, newest):
                cause = state if isinstance(state, Exception) else "it opens at another state"
                failures.append(f"write {writes}, {call.name} {call.paths[0]}, {how}: {cause}")
    return {
        "writes": writes,
        "commits": commits,
        "folders_opened": len(states),
        "failures": len(failures),
        "first_failures": failures[:5],
    }


def _open(image: Image, opening: Opening) -> object:
    """A digest of all that the folder has committed, or the error of opening it."""
    with scratch_folder() as folder:
        for path, content in sorted(image.items()):
            if content is None:
                (folder / path).mkdir(exist_ok=True)
            else:
                (folder / path).write_bytes(content)
        try:
            return hashlib.sha256(repr(opening(folder)).encode()).digest()
        except (EdgeflError, OSError) as error:
            return error


def open_gateway(folder: Path) -> object:
    store = GatewayStore(folder)
    with closing(store.database):
        store.database.check()
        progress, weights, memory = store.state()
        release = store.book(), weights_sha256(store.released_weights())
        steps = [store.step(number) for number in sorted(store.step_sizes())]
        tensors = weights_sha256(weights), weights_sha256(memory)
        history = store.records(), store.devices(), [*store.audit.entries()]
        return progress, tensors, release, steps, history


def open_device(folder: Path) -> object:
    store = DeviceStore(folder)
    with closing(store.database):
        store.database.check()
        membership, standing = store.membership(), store.standing()
        if standing.version is None:
            if (folder / "kit").exists():
                ModelPackage(folder / "kit")
            return membership
        assert membership.offer
        job, package = job_in(membership.offer), ModelPackage(folder / "kit")
        state = store.state(method_of(job).strategy(package))
        if store.standing() != standing or (standing.memory and not state.memory):
            raise EdgeflError("the store had to repair it")
        bundle = store.path_of(standing.served).iterdir() if standing.served else ()
        files = {
            path.relative_to(folder): path.read_bytes()
            for path in sorted((*bundle, *package.folder.iterdir()))
        }
        tensors = weights_sha256(state.weights), weights_sha256(state.memory)
        return membership, standing, state.version, tensors, state.pending, files
