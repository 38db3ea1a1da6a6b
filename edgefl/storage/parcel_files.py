"""Reads and writes parcels where a user asks, without destroying anything else."""

from pathlib import Path

from edgefl.wire.parcels import TITLE
from edgefl_models.errors import EdgeflError
from edgefl_models.files import write_file

MAX_BYTES = 2**31 - 2**20  # what the cipher seals at once


def check_destination(path: Path) -> None:
    if path.exists() and not _is_parcel(path):
        raise EdgeflError(f"{path} exists and is not a parcel. Name a new file.")
    if not path.absolute().parent.is_dir():
        raise EdgeflError(f"{path.parent}: no such folder.")


def write_parcel(path: Path, parcel: bytes) -> None:
    check_destination(path)
    write_file(path, parcel)


def read_parcel(path: Path, max_bytes: int = MAX_BYTES) -> bytes:
    size = path.stat().st_size
    if not _is_parcel(path):
        raise EdgeflError(f"{path} is not a parcel. Name a file that `pack` wrote.")
    if size > max_bytes:
        raise EdgeflError(f"{path} has {size:,} bytes, more than such a parcel can need.")
    return path.read_bytes()


def _is_parcel(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(TITLE)) == TITLE
