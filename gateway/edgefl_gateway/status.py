"""What `gateway status` shows."""

from collections import Counter
from typing import Any

import msgspec
from msgspec import Struct

from edgefl.commands.console import one_line
from edgefl.rounds.coordinator import Coordinator
from edgefl.storage.live import read_live
from edgefl.storage.lock import is_running
from edgefl.wire.messages import read_release
from edgefl_gateway.store import Store


class DeviceView(Struct, frozen=True):
    state: str = "absent"
    rows: int = 0
    release: int = 0
    problem: str = ""


class LiveView(Struct, frozen=True):
    devices: dict[str, DeviceView] = {}
    present: int = 0
    needed: int = 0
    awaited: tuple[str, ...] = ()
    dropped: dict[str, int] = {}
    problem: str = ""


def live_view(rules: Coordinator, dropped: Counter[str], problem: str) -> LiveView:
    devices = {
        name: DeviceView(member.state, member.rows, member.status.release, member.status.problem)
        for name, member in rules.roster.members.items()
    }
    awaited = tuple(sorted(rules.round.awaited)) if rules.round else ()
    needed = 0 if rules.finished else rules.needed
    return LiveView(devices, len(rules.roster.available()), needed, awaited, dict(dropped), problem)


def read_status(store: Store) -> dict[str, Any]:
    live, running = read_live(store.folder, LiveView), is_running(store.folder)
    with store.database.transaction(write=False):
        setup, version, signed = store.setup(), store.progress().version, store.release()
        registrations, records = store.registrations(), store.records()
    release = read_release(signed) if signed else None
    devices = []
    for name, registration in registrations.items():
        view = live.devices.get(name, DeviceView())
        if registration.keys is None:
            view = DeviceView("invited")
        elif not running and view.state != "stopped":
            view = msgspec.structs.replace(view, state="unknown")
        devices.append({"name": name, **msgspec.structs.asdict(view)})
    done = release is not None and release.final
    taking_part = ("idle", "training")
    return {
        "fleet": setup.fleet,
        "running": running,
        "done": done,
        "round": version.round,
        "rounds": setup.job.rounds,
        "weights_sha256": version.sha256.hex(),
        "release": release.number if release else None,
        "release_round": release.version.round if release else None,
        "present": live.present if running else 0,
        "needed": live.needed,
        "missing": [d["name"] for d in devices if not (d["state"] in taking_part and d["rows"])],
        "awaited": list(live.awaited) if running else [],
        "devices": devices,
        "dropped": live.dropped,
        "problem": live.problem if running else "",
        "history": msgspec.to_builtins([r for n, r in records.items() if 0 < n <= version.round]),
    }


def status_lines(status: dict[str, Any]) -> list[str]:
    state = "done" if status["done"] else "running" if status["running"] else "not running"
    lines = [
        f"{status['fleet']}: round {status['round']} of {status['rounds']}, {state}",
        f"Weights: {status['weights_sha256']}",
    ]
    if status["release"]:
        lines.append(f"Release {status['release']}, from round {status['release_round']}")
    if scored := [record for record in status["history"] if record["score"] is not None]:
        lines.append(f"Validation score: {scored[-1]['score']:.4f} at round {scored[-1]['round']}")
    if status["running"] and not status["done"]:
        lines.append(f"Devices: {status['present']} present, {status['needed']} needed")
        lines += [
            f"{title}: {', '.join(status[key])}"
            for key, title in (("missing", "Missing"), ("awaited", "Waiting for updates from"))
            if status[key]
        ]
    if status["dropped"]:
        counts = ", ".join(f"{count} {cause}" for cause, count in status["dropped"].items())
        lines.append(f"Messages dropped since the last start: {counts}")
    if status["problem"]:
        lines.append(status["problem"])
    width = max((len(device["name"]) for device in status["devices"]), default=0)
    for device in status["devices"]:
        lines.append(
            f"  {device['name']:{width}}  {device['state']:13} {device['rows']:>9,} examples  "
            f"release {device['release']}  {one_line(device['problem'])}".rstrip()
        )
    return lines
