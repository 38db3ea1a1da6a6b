"""The bounded folder of rows that `device serve` fills and `device run` trains on.

It holds numbered JSON Lines files, so any tool can read it.
"""

import logging
import os
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import msgspec

from edgefl_models.errors import EdgeflError
from edgefl_models.files import sync

log = logging.getLogger(__name__)

ROWS = "rows"
SEGMENTS = 16
# Training reads no file with this ending.
SET_ASIDE = ".old"

_SEGMENT = re.compile(r"rows-(\d{9})\.(jsonl|old)")


class TooManyRows(EdgeflError):
    """The error that one request's rows exceed the whole folder's limit."""


def _segments(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _SEGMENT.fullmatch(path.name))


def _add_segment(folder: Path) -> Path:
    last = max((int(path.stem.removeprefix("rows-")) for path in _segments(folder)), default=0)
    path = folder / f"rows-{last + 1:09}.jsonl"
    path.touch(0o600)
    sync(folder)
    return path


def prepare_row_folder(folder: Path) -> None:
    """Leaves a folder that training takes for data that has yet to come."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    sync(folder.parent)
    segments = _segments(folder)
    if not segments or segments[-1].suffix == SET_ASIDE:
        _add_segment(folder)


class RowFolder:
    """The one writer of a folder of rows. It must hold the folder's lock."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder, self.max_bytes = folder, max_bytes
        self._lock = threading.Lock()
        self._columns: Collection[str] | None = None
        prepare_row_folder(folder)
        newest = _segments(folder)[-1]
        os.truncate(newest, newest.read_bytes().rfind(b"\n") + 1)  # a power cut's half line
        self._make_room(0)

    @property
    def held_bytes(self) -> int:
        with self._lock:
            return self._held_bytes()

    def append(self, rows: Sequence[Mapping[str, object]]) -> None:
        """Returns once the rows are on disk. They all have the same keys, and stay in one file."""
        lines = msgspec.json.Encoder().encode_lines(rows)
        if len(lines) > self.max_bytes:
            raise TooManyRows(
                f"These rows take {len(lines):,} bytes, and {self.folder} may hold "
                f"{self.max_bytes:,}. Send fewer at once, or raise --rows-mb."
            )
        with self._lock:
            prepare_row_folder(self.folder)  # its owner may have emptied it
            if rows[0].keys() != self._columns:
                self._set_aside_all_but(rows[0].keys())
            newest = _segments(self.folder)[-1]
            size = newest.stat().st_size
            if size and size + len(lines) > self.max_bytes // SEGMENTS:
                newest, size = _add_segment(self.folder), 0
            self._make_room(len(lines))
            try:
                with newest.open("ab") as file:
                    file.write(lines)
                sync(newest)
            except OSError:
                os.truncate(newest, size)
                raise

    def _held_bytes(self) -> int:
        return sum(path.stat().st_size for path in _segments(self.folder))

    def _make_room(self, needed: int) -> None:
        excess = self._held_bytes() + needed - self.max_bytes
        for oldest in _segments(self.folder)[:-1]:
            if excess > 0:
                excess -= oldest.stat().st_size
                oldest.unlink()

    def _set_aside_all_but(self, columns: Collection[str]) -> None:
        """One file that lacks a column of a new job would make the whole folder unreadable."""
        in_use = (path for path in _segments(self.folder) if path.suffix != SET_ASIDE)
        if others := [path for path in in_use if _lacks_one_of(columns, path)]:
            _add_segment(self.folder)
        for path in others:
            log.warning("%s has another job's columns; it is no longer trained on", path)
            path.rename(path.with_suffix(SET_ASIDE))
        self._columns = columns


def _lacks_one_of(columns: Collection[str], path: Path) -> bool:
    with path.open("rb") as file:
        first = file.readline()
    try:
        return not set(columns) <= msgspec.json.decode(first, type=dict).keys()
    except ValueError:  # empty, or a damaged line that training skips
        return False
