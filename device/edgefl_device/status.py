"""What `device status` shows."""

from typing import Any

from msgspec import Struct

from edgefl.storage.live import read_live
from edgefl.storage.lock import is_running
from edgefl_device.accounts import privacy_lines, privacy_status
from edgefl_device.store import DeviceStore


class LiveDevice(Struct, frozen=True):
    """What only the running device knows, in the form that it leaves for `status`."""

    state: str = "joining"
    rows: int = 0
    skipped: dict[str, int] = {}
    dropped: dict[str, int] = {}
    problem: str = ""


def read_status(store: DeviceStore) -> dict[str, Any]:
    live, running = read_live(store.folder, LiveDevice), is_running(store.folder)
    with store.database.transaction(write=False):
        membership, standing = store.membership(), store.standing()
        pending = bool(store.database.sizes("pending"))
        privacy = privacy_status(store)
    return {
        "name": membership.invitation.device,
        "fleet": membership.invitation.fleet,
        "enrolled": membership.certificate is not None,
        "job": membership.offer.number if membership.offer else None,
        "certificate_expires": membership.tls_expires or None,
        "state": live.state if running else "stopped",
        "done": standing.ending is not None,
        "round": standing.version.round if standing.version else 0,
        "weights_sha256": standing.version.sha256.hex() if standing.version else None,
        "release": standing.served.number if standing.served else None,
        "release_round": standing.served.version.round if standing.served else None,
        "bundle": str(store.path_of(standing.served)) if standing.served else None,
        "pending": pending,
        "rows": live.rows,
        "skipped": live.skipped,
        "dropped": live.dropped,
        "problem": (live.problem if running else "") or standing.release.refusal,
        **privacy,
    }


def status_lines(status: dict[str, Any]) -> list[str]:
    lines = [f"{status['name']} of {status['fleet']}: {status['state']}, round {status['round']}"]
    if not status["enrolled"]:
        lines.append("The gateway has not answered yet. `edgefl device run` finishes enrolling.")
    if status["weights_sha256"]:
        lines.append(f"Weights: {status['weights_sha256']}")
    if status["release"]:
        lines.append(
            f"Serving release {status['release']}, from round {status['release_round']}: "
            f"{status['bundle']}"
        )
    lines.append(f"Examples: {status['rows']:,}")
    lines += [f"  left out, {cause}: {count:,}" for cause, count in status["skipped"].items()]
    lines += privacy_lines(status["privacy"])
    if status["pending"]:
        lines.append("An update is waiting for the gateway's verdict.")
    lines += [f"Messages dropped, {cause}: {count:,}" for cause, count in status["dropped"].items()]
    return [*lines, status["problem"]] if status["problem"] else lines


def parting_words(store: DeviceStore) -> str:
    standing = store.standing()
    if standing.ending is None:
        return f"Stopped after round {standing.version.round if standing.version else 0}."
    outcome = standing.release.refusal or f"release {standing.release.number} is in place"
    if standing.ending.refusal:
        outcome = f"its release was refused: {standing.ending.refusal}"
    return f"Done: round {standing.ending.round} is committed, and {outcome}."
