"""One file's lines, in blocks, and what becomes of those that cannot be read."""

import gzip
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from edgefl_models.errors import EdgeflError

BLOCK_CHARACTERS = 1 << 16
MAX_ROW_CHARACTERS = 1 << 24
MAX_COLUMNS = 16_384
HALF_WRITTEN = "half-written last line"
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
GZIP_SUFFIXES = (".gz", ".gzip")

_ROTATED = re.compile(r"([.-]\d[\d_-]*)?(\.gz|\.gzip)?$")
_DAMAGE = re.compile("[\0\ud800-\udfff]")


class RowBlock(NamedTuple):
    """Some rows, column by column, and the line on which each starts."""

    lines: Sequence[int]
    columns: Sequence[Sequence[str]]


class Source(Protocol):
    """One file in one format."""

    names: list[str]
    delimiter: str

    def batches(self, columns: Sequence[int]) -> Iterator[RowBlock]: ...


class BadRow(Exception):
    """A row cannot be read. `cause` is short, for counting; `message` says what to do."""

    def __init__(self, cause: str, message: str) -> None:
        self.cause, self.message = cause, message


def shown(cell: str) -> str:
    cell = cell if len(cell) <= 40 else cell[:40] + "..."
    return '"' + "".join(c if c.isprintable() else "?" for c in cell) + '"'


def suffix_of(path: Path) -> str:
    """It is ".csv" also for the older parts of a log: log.csv.1 and log.csv.2.gz."""
    return Path(_ROTATED.sub("", path.name.lower(), count=1)).suffix


def place_in(path: Path, line: int) -> str:
    if path.is_dir():  # of pictures or recordings
        return f"{path}, file {line}"
    return f"{path}, {'row' if suffix_of(path) in PARQUET_SUFFIXES else 'line'} {line}"


def is_damaged(text: str) -> bool:
    """Whether it holds zeros, as a power cut leaves them, or bytes that were not UTF-8."""
    return "\0" in text or (not text.isascii() and _DAMAGE.search(text) is not None)


def check_intact(text: str) -> None:
    if "\0" in text:
        advice = "Save the file as UTF-8, or remove the line if a power cut left them."
        raise BadRow("zero bytes", f"this holds zero bytes, so it is not UTF-8 text. {advice}")
    if is_damaged(text):
        raise BadRow("not UTF-8", "this is not UTF-8 text. Save the file as UTF-8.")


class DataFile:
    """A file's lines. A bad row is an error, except in a growing file, which nobody tends."""

    def __init__(self, path: Path, growing: bool = False) -> None:
        self.path = path
        self.growing = growing
        self.skips_bad_rows = growing
        self.skipped: Counter[str] = Counter()
        self.skipped_lines: list[int] = []
        self.first_error: EdgeflError | None = None

    def error(self, line: int, message: str) -> EdgeflError:
        return EdgeflError(f"{place_in(self.path, line)}: {message}")

    def reject(self, line: int, bad: BadRow) -> None:
        self.first_error = self.first_error or self.error(line, bad.message)
        if not self.skips_bad_rows:
            raise self.first_error from None
        self.skipped_lines.append(line)
        self.skipped[bad.cause] = 1 if bad.cause == HALF_WRITTEN else self.skipped[bad.cause] + 1

    def reject_every_line(self, error: EdgeflError) -> None:
        self.first_error = error
        lines = sum(block.count("\n") + 1 for _, block in self.blocks())
        self.skipped["file without the job's columns"] = lines

    def head(self, lines: int) -> list[str]:
        """The first lines, or as many as a few megabytes hold."""
        found: list[str] = []
        characters = 0
        for _, block in DataFile(self.path, self.growing).blocks():
            found += block.split("\n")
            characters += len(block)
            if len(found) >= lines or characters >= 1 << 21:
                break
        return found[:lines]

    def blocks(self) -> Iterator[tuple[int, str]]:
        """Whole lines, without the last one's end, and the first one's number."""
        line = 1
        opened = gzip.open if self.path.suffix.lower() in GZIP_SUFFIXES else open
        try:
            with opened(self.path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
                while block := file.read(BLOCK_CHARACTERS):
                    if block[-1] != "\n":
                        block += (rest := file.readline(MAX_ROW_CHARACTERS))
                        if len(rest) == MAX_ROW_CHARACTERS:
                            raise self.error(
                                line + block.count("\n", 0, -1),
                                f"the line has over {MAX_ROW_CHARACTERS:,} characters. Split it.",
                            )
                    if block[-1] != "\n":
                        # Reading on would take the rest of this line for a new one.
                        yield from self._unfinished(line, block)
                        return
                    yield line, block[:-1]
                    line += block.count("\n")
        except (EOFError, zlib.error, gzip.BadGzipFile):
            advice = "Copy it again, or remove it."
            self.reject(line, BadRow("damaged archive", f"the archive is damaged. {advice}"))
        except OSError as error:
            raise EdgeflError(
                f"{self.path} cannot be read: {error.strerror}. Check its path and permissions."
            ) from error

    def _unfinished(self, line: int, block: str) -> Iterator[tuple[int, str]]:
        if not self.growing:
            yield line, block
            return
        finished, line_end, last = block.rpartition("\n")
        if last.strip():
            self.skipped[HALF_WRITTEN] = 1
        if line_end:
            yield line, finished
