"""Writes that a power cut leaves either whole or absent."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def new_file(path: Path, mode: int = 0o644, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """Yields an empty file that takes the place of `path` if the block ends well.

    One that is not `durable` is still never seen half written, but a power cut may empty it.
    """
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        if durable:
            sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        sync(path.parent)


def write_file(path: Path, content: bytes | Sequence[memoryview], mode: int = 0o644) -> None:
    with new_file(path, mode) as file:
        file.writelines([content] if isinstance(content, bytes) else content)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder that takes the place of `path` if the block ends well."""
    path = path.resolve()
    # An empty folder may be a mount point or the working folder, so it is filled where it is.
    in_place = path.is_dir() and not any(path.iterdir())
    path.parent.mkdir(parents=True, exist_ok=True)
    beside = path if in_place else path.parent
    scratch = Path(tempfile.mkdtemp(prefix=f".{path.name}.", suffix=".partial", dir=beside))
    try:
        building = scratch / "new"
        building.mkdir()
        yield building
        for entry in [*building.rglob("*"), building]:
            sync(entry)
        if in_place:
            # A database goes last: it is what makes the folder count as made.
            for entry in sorted(building.iterdir(), key=lambda entry: entry.suffix == ".db"):
                entry.rename(path / entry.name)
        else:
            if path.exists():
                path.rename(scratch / "old")
            building.rename(path)
        sync(beside)
    finally:
        shutil.rmtree(scratch)
