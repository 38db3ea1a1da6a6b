"""Commands for devices that no network reaches."""

from pathlib import Path
from typing import Annotated

import typer

from edgefl_gateway.cli.options import Folder


def pack(
    folder: Folder,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The device.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The parcel to write.")],
) -> None:
    """Seal a one-shot job, and its release if there is one, in a file for one device."""
    from edgefl_gateway import parcels
    from edgefl_gateway.store import GatewayStore

    release = parcels.pack(GatewayStore(folder), name, file)
    print(f"Packed the job{f' and release {release}' if release else ''} for {name} in {file}")


def unpack(
    folder: Folder,
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="From `device pack`.")],
) -> None:
    """Take devices' uploads from files. `run` then adds them to the mixture."""
    from edgefl_gateway import parcels
    from edgefl_gateway.store import GatewayStore

    print(*parcels.unpack(GatewayStore(folder), files), sep="\n")
