"""Writes that a power cut leaves either whole or absent."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_file(path: Path, content: bytes | Sequence[memoryview], mode: int = 0o644) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines([content] if isinstance(content, bytes) else content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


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
