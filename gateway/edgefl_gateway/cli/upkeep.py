"""Commands for the gateway's keys, backups and audit log."""

import time
from pathlib import Path
from typing import Annotated

import typer

from edgefl.console import AsJson, print_json
from edgefl_gateway.cli.options import Folder
from edgefl_models.errors import EdgeflError

BackupFile = Annotated[Path, typer.Argument(metavar="FILE", help="The backup.")]


def rotate(folder: Folder) -> None:
    """Replace the gateway's signing and sealing keys. Devices follow by themselves."""
    from edgefl.storage.lock import interrupting
    from edgefl_gateway.membership import rotate_keys
    from edgefl_gateway.store import GatewayStore

    store = GatewayStore(folder)
    with interrupting(folder):
        rotate_keys(store)
    print("The gateway has new keys.")


def backup(folder: Folder, file: BackupFile) -> None:
    """Write the gateway's state, keys included, to one file. It may be running."""
    from edgefl_gateway.backups import back_up
    from edgefl_gateway.store import GatewayStore

    done = back_up(GatewayStore(folder), file)
    print(f"Backed up round {done} to {file}. It holds the fleet's keys.")


def restore(
    folder: Folder,
    file: BackupFile,
    broker: Annotated[
        str | None, typer.Option(metavar="URL", help="The broker's address, if it has changed.")
    ] = None,
    last_round: Annotated[
        int | None,
        typer.Option(min=0, help="With device-level privacy: the lost gateway's last round."),
    ] = None,
) -> None:
    """Make a gateway's folder from a backup."""
    from edgefl_gateway import backups

    done, budget = backups.restore(file, folder, broker, last_round)
    print(
        f"Restored round {done} to {folder}.\n"
        "The backup knows nothing of what came after it: repeat any later revocation before you "
        "run the gateway, and invite again the devices that enrolled later. Open invitations are "
        "void."
    )
    if budget:
        print(budget)


def log(
    folder: Folder,
    as_json: AsJson = False,
    since: Annotated[
        str | None,
        typer.Option(metavar="HASH", help="Prove that this entry is still in the chain."),
    ] = None,
) -> None:
    """Check and print the audit log."""
    from edgefl_gateway.store import GatewayStore

    entries = GatewayStore(folder).audit.entries()
    if since and not any(entry["hash"] == since.lower() for entry in entries):
        raise EdgeflError(
            f"No entry has the hash {since}. The log was altered or restored from a backup."
        )
    for entry in entries:
        if as_json:
            print_json(entry)
            continue
        when = time.strftime("%Y-%m-%d %H:%M:%SZ", time.gmtime(entry.pop("time")))
        event, chained = entry.pop("event"), entry.pop("hash")
        details = (
            f"{key}={','.join(value) if isinstance(value, list) else value}"
            for key, value in entry.items()
            if value not in ("", None)
        )
        print(when, event, *details, chained)
