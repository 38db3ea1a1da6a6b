"""Reads and writes parcels where a user asks, without destroying anything else."""

import io
from pathlib import Path
from typing import NamedTuple

from edgefl.wire.envelope import MAX_PACKET_BYTES, parse
from edgefl.wire.errors import Dropped
from edgefl.wire.parcels import TITLE
from edgefl_models.errors import EdgeflError
from edgefl_models.files import SHARED, write_file

MAX_BYTES = 2**31 - 2**20  # what the cipher seals at once


class ParcelRoute(NamedTuple):
    """The fleet of a parcel, and who packed it for whom."""

    fleet: str
    sender: str
    recipient: str

    def __str__(self) -> str:
        sender, recipient = (name or "the gateway" for name in (self.sender, self.recipient))
        return f"from {sender} to {recipient} in {self.fleet}"


def check_destination(path: Path, route: ParcelRoute | None) -> None:
    """Only an earlier parcel with the same route gives way, as the new one stands in for it."""
    if path.exists():
        with path.open("rb") if _is_parcel(path) else io.BytesIO() as file:
            earlier = _route_of(file.read(MAX_PACKET_BYTES))
        if earlier is None:
            raise EdgeflError(f"{path} exists and is not a parcel. Name a new file.")
        if earlier != route:
            raise EdgeflError(f"{path} is another parcel, {earlier}. Name a new file.")
    if not path.absolute().parent.is_dir():
        raise EdgeflError(f"{path.parent}: no such folder.")


def write_parcel(path: Path, parcel: bytes) -> None:
    check_destination(path, _route_of(parcel[:MAX_PACKET_BYTES]))
    write_file(path, parcel, SHARED)  # it is sealed, and whoever carries it must read it


def read_parcel(path: Path, max_bytes: int = MAX_BYTES) -> bytes:
    size = path.stat().st_size
    if not _is_parcel(path):
        raise EdgeflError(f"{path} is not a parcel. Name a file that `pack` wrote.")
    if size > max_bytes:
        raise EdgeflError(f"{path} has {size:,} bytes, more than such a parcel can need.")
    return path.read_bytes()


def _route_of(start: bytes) -> ParcelRoute | None:
    try:
        header = parse(start[len(TITLE) + 1 :]).header
    except Dropped:
        return None
    return ParcelRoute(header.fleet, header.sender, header.recipient)


def _is_parcel(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(TITLE)) == TITLE
