"""The bounded folder of rows that `device serve` fills and `device run` trains on.

It holds numbered JSON Lines files, so any tool can read it. Their pictures or recordings lie in
a folder beside each.
"""

import logging
import os
import re
import shutil
import threading
import uuid
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from edgefl_models.data.media import suffix_of_content
from edgefl_models.errors import EdgeflError
from edgefl_models.files import new_file, sync, write_file

log = logging.getLogger(__name__)

ROWS = "rows"
SEGMENTS = 16
# Training reads no file with this ending.
SET_ASIDE = ".old"
FILES = ".files"
DEFAULT_MAX_BYTES = 64 * 10**6
TALLY, TRAINED = ".tally", ".trained"

_SEGMENT = re.compile(r"rows-(\d{9})\.(jsonl|old)")


class TooManyRows(EdgeflError):
    """The error that one request's rows exceed the whole folder's limit."""


class Tally(msgspec.Struct):
    """The bound that a folder was last given, and the rows that it has dropped at its bounds."""

    max_bytes: int | None = None
    dropped: int = 0
    dropped_untrained: int = 0


def read_tally(folder: Path) -> Tally:
    try:
        return msgspec.json.decode((folder / TALLY).read_bytes(), type=Tally)
    except (OSError, ValueError):
        return Tally()


def note_trained(sizes: Mapping[Path, int]) -> None:
    """Marks how far a round has read, if these files are those of a folder of posted rows."""
    if segments := [path for path in sizes if _SEGMENT.fullmatch(path.name)]:
        newest = max(segments)
        with suppress(OSError), new_file(newest.with_name(TRAINED), durable=False) as file:
            file.write(msgspec.json.encode((newest.stem, sizes[newest])))


def _trained_bytes(segment: Path) -> int:
    try:
        mark = segment.with_name(TRAINED).read_bytes()
        newest, size = msgspec.json.decode(mark, type=tuple[str, int])
    except (OSError, ValueError):
        return 0
    return segment.stat().st_size if segment.stem < newest else size * (segment.stem == newest)


def _segment_name(number: int) -> str:
    return f"rows-{number:09}.jsonl"


def _segments(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("rows-*") if _SEGMENT.fullmatch(path.name))


def _size(segment: Path) -> int:
    files = segment.with_suffix(FILES).glob("*")
    return sum(path.stat().st_size for path in (segment, *files))


def _split_off_files(
    rows: Sequence[Mapping[str, object]], segment: Path
) -> tuple[bytes, dict[Path, bytes]]:
    """The rows' lines, with a path in place of each cell of bytes, and those bytes by path."""
    files: dict[Path, bytes] = {}

    def cell_for(cell: object) -> object:
        if not isinstance(cell, bytes):
            return cell
        name = f"{segment.stem}{FILES}/{uuid.uuid4().hex}{suffix_of_content(cell)}"
        files[segment.parent / name] = cell
        return name

    named = [{name: cell_for(cell) for name, cell in row.items()} for row in rows]
    return msgspec.json.Encoder().encode_lines(named), files


def _add_segment(folder: Path) -> Path:
    last = max((int(path.stem.removeprefix("rows-")) for path in _segments(folder)), default=0)
    if not last:  # the numbers start again
        (folder / TRAINED).unlink(missing_ok=True)
    path = folder / _segment_name(last + 1)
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
    """The one writer of a folder of rows. It must hold the folder's lock.

    Without `max_bytes` it keeps the bound that it was last given, or one that all its rows fit.
    """

    def __init__(self, folder: Path, max_bytes: int | None = None) -> None:
        self.folder, self.tally = folder, read_tally(folder)
        self._lock = threading.Lock()
        self._columns: Collection[str] | None = None
        self._saved, self._is_tidy = msgspec.structs.replace(self.tally), False
        self.tally.max_bytes = max_bytes or self.tally.max_bytes
        self.max_bytes = self.tally.max_bytes or max(DEFAULT_MAX_BYTES, self._held_bytes())
        try:
            self._tidy()
        except OSError as error:  # predictions need no disk, and each post tries again
            log.warning("no row can be saved in %s: %s", folder, error.strerror)

    @property
    def held_bytes(self) -> int:
        with self._lock:
            return self._held_bytes()

    def append(
        self, rows: Sequence[Mapping[str, object]], optional: Collection[object] = ()
    ) -> None:
        """Returns once the rows are on disk. They all have the same keys, and stay in one file.

        Earlier rows are still trained on if they lack only `optional` keys.
        """
        lines, files = _split_off_files(rows, self.folder / _segment_name(0))
        if (added := len(lines) + sum(map(len, files.values()))) > self.max_bytes:
            raise TooManyRows(
                f"These rows take {added:,} bytes, and {self.folder} may hold "
                f"{self.max_bytes:,}. Send fewer at once, or raise --rows-mb."
            )
        with self._lock:
            self._tidy()
            if (needed := rows[0].keys() - optional) != self._columns:
                self._set_aside_all_but(needed)
            newest = _segments(self.folder)[-1]
            size = newest.stat().st_size
            is_full = _size(newest) + added > self.max_bytes // SEGMENTS
            # A file's first lines name its columns.
            if size and (is_full or (optional and _lacks_one_of(rows[0].keys(), newest))):
                newest, size = _add_segment(self.folder), 0
            self._make_room(added)
            if files:  # now that their folder is known
                lines, files = _split_off_files(rows, newest)
                newest.with_suffix(FILES).mkdir(0o700, exist_ok=True)
                sync(self.folder)
            try:
                for path, content in files.items():
                    write_file(path, content, 0o600)
                with newest.open("ab") as file:
                    file.write(lines)
                sync(newest)
            except OSError:
                os.truncate(newest, size)
                for path in files:
                    path.unlink(missing_ok=True)
                raise

    def _tidy(self) -> None:
        prepare_row_folder(self.folder)  # its owner may have emptied it
        if not self._is_tidy:
            newest = _segments(self.folder)[-1]
            os.truncate(newest, newest.read_bytes().rfind(b"\n") + 1)  # a power cut's half line
            self._make_room(0)
            self._is_tidy = True

    def _held_bytes(self) -> int:
        return sum(map(_size, _segments(self.folder)))

    def _make_room(self, needed: int) -> None:
        excess = self._held_bytes() + needed - self.max_bytes
        for oldest in _segments(self.folder)[:-1]:
            if excess > 0:
                excess -= _size(oldest)
                self._drop(oldest)
        if self.tally != self._saved:
            write_file(self.folder / TALLY, msgspec.json.encode(self.tally), 0o600)
            self._saved = msgspec.structs.replace(self.tally)

    def _drop(self, segment: Path) -> None:
        lines = segment.read_bytes()
        untrained = lines.count(b"\n", _trained_bytes(segment))
        shutil.rmtree(segment.with_suffix(FILES), ignore_errors=True)
        segment.unlink()
        self.tally.dropped += lines.count(b"\n")
        self.tally.dropped_untrained += untrained
        if untrained:
            log.warning("dropped %d rows that no round has trained on; raise --rows-mb", untrained)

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
