"""Commands that let devices in and shut them out."""

from pathlib import Path
from typing import Annotated

import typer

from edgefl_gateway.cli.options import Folder


def invite(
    folder: Folder,
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="A name for each device.")],
    days: Annotated[
        float, typer.Option(min=1e-6, max=3650, help="How long the tokens stay valid.")
    ] = 14,
    out: Annotated[
        Path | None, typer.Option(help="Write NAME.token files to this folder, and print none.")
    ] = None,
    broker: Annotated[
        str | None, typer.Option(metavar="URL", help="The broker as this device reaches it.")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Revoke the board that has this name now.")
    ] = False,
) -> None:
    """Print a single-use token for each device."""
    from edgefl_gateway import membership
    from edgefl_gateway.store import GatewayStore
    from edgefl_models.files import write_file

    made: dict[str, str] = {}

    def deliver(tokens: dict[str, str]) -> None:
        if out is None:
            made.update(tokens)
            return
        out.mkdir(0o700, parents=True, exist_ok=True)
        for name, token in tokens.items():
            write_file(out / f"{name}.token", f"{token}\n".encode(), 0o600)

    membership.invite(
        GatewayStore(folder), names, deliver, days=days, broker=broker, replacing=replace
    )
    for token in made.values():
        print(token)


def revoke(
    folder: Folder, name: Annotated[str, typer.Argument(metavar="NAME", help="The device.")]
) -> None:
    """Refuse a device's updates, and keep later steps from it."""
    from edgefl_gateway import membership
    from edgefl_gateway.store import GatewayStore

    store = GatewayStore(folder)
    note = store.role().revocation_note(name)
    membership.revoke(store, name)
    print(f"Revoked {name}. {note}".rstrip())
