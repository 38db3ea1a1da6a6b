"""Reading chosen columns from a file or a folder, in one pass."""

from array import array
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Literal

import numpy as np

from edgefl_models.data.formats import PlainText, data_files, open_source, passed_over
from edgefl_models.data.json_lines import JsonLines
from edgefl_models.data.lines import HALF_WRITTEN, BadRow, DataFile, RowBlock, Source, shown
from edgefl_models.data.media import INLINE, MediaFiles
from edgefl_models.data.names import ColumnNames, folded, listed
from edgefl_models.data.numbers import (
    EMPTY_WORDS,
    TRUTH_VALUES,
    decimal_mark,
    is_number,
    parse_numbers,
)
from edgefl_models.data.parquet import Parquet
from edgefl_models.data.table import STREAM_KEY, Columns, Places, Table, TextColumnBuilder, Timing
from edgefl_models.data.times import with_cells_filled
from edgefl_models.data.timestamps import TimeColumnBuilder, bad_time, is_bad_time
from edgefl_models.errors import EdgeflError

SAMPLE_ROWS = 1000
# A growing file with more bad rows than both of these is the wrong file, not a damaged one.
MAX_BAD_ROWS = 10
MAX_BAD_SHARE = 0.2
PASSED_OVER = "file that is not read"


def is_plain_text(path: Path | str, wanted: Collection[str] = ()) -> bool:
    """A .txt file is not, if it has a header that names the `wanted` columns."""
    return "plain" in data_files(Path(path), wanted).values()


def sources(path: Path, wanted: Collection[str] = ()) -> Iterator[tuple[DataFile, Source]]:
    found = False
    for name, kind in data_files(path, wanted).items():
        if source := open_source(file := DataFile(name), kind, wanted):
            found = True
            yield file, source
    if not found:
        raise EdgeflError(f"{path} is empty. Check that it was saved in full.")


def _growing_sources(
    path: Path, wanted: Collection[str]
) -> Iterator[tuple[DataFile, Source | None]]:
    """A power cut can spoil a new file's header. That must not cost the folder's other files."""
    for name, kind in data_files(path, wanted).items():
        try:
            if source := open_source(file := DataFile(name, growing=True), kind, wanted):
                list(map(ColumnNames(name, source.names).position, wanted))
        except EdgeflError as error:
            if name == path:
                raise
            file.reject_every_line(error)
            source = None
        yield file, source


def named_batches(
    file: DataFile,
    source: Source,
    names: Sequence[str],
    optional: Collection[str],
    paths: Collection[str],
    lists: Collection[str] = (),
) -> Iterator[RowBlock]:
    """A column for each name. An optional one that the file lacks is empty. Paths get absolute."""
    folder = file.path.absolute().parent
    header = ColumnNames(file.path, source.names)
    present = [name for name in names if name in header or name not in optional]
    _keep_lists(source, [source.names[header.position(n)] for n in lists if n in header])
    for lines, columns in source.batches([header.position(name) for name in present]):
        cells = dict(zip(present, columns, strict=True))
        for name in cells.keys() & paths:
            cells[name] = [
                str(folder / cell) if cell and not cell.startswith(INLINE) else cell
                for cell in map(str.strip, cells[name])
            ]
        yield RowBlock(lines, [cells.get(name) or [""] * len(lines) for name in names])


def _keep_lists(source: Source, names: Collection[str]) -> None:
    if isinstance(source, JsonLines | Parquet):
        source.keeps_lists = names


class _TableBuilder:
    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self.times = TimeColumnBuilder(columns.day_first)
        self.text = {name: TextColumnBuilder() for name in columns.text}
        # An array grows in place, where joining parts would need the memory twice.
        self.numbers = {name: array("f") for name in columns.numbers}
        self.places = Places()
        self.streams: TextColumnBuilder | None = None

    def add_file(self, file: DataFile, source: Source, strip: bool) -> None:
        asked, mark, names = self._columns, None, [*self.text, *self.numbers]
        clock = [asked.time] if asked.time else []
        optional = [*asked.optional, *(name for name in clock if name not in names)]
        builders = list(self.text.values())
        if self.streams is None and STREAM_KEY in source.names:
            self.streams = TextColumnBuilder()
            self.streams.extend([""] * self.places.rows, strip=False)
        if self.streams:
            names, builders = [STREAM_KEY, *names], [self.streams, *builders]
            optional.append(STREAM_KEY)
        blocks = named_batches(file, source, names + clock, optional, asked.paths, asked.lists)
        for lines, columns in blocks:
            texts, digits = columns[: len(builders)], columns[len(builders) : len(names)]
            mark = mark or decimal_mark(digits, source.delimiter)
            failures = self._bad_times(times := columns[-1] if clock else ())
            values = []
            for name, cells in zip(self.numbers, digits, strict=True):
                parsed, failed = parse_numbers(cells, name, mark or ".", asked.missing)
                values.append(parsed)
                failures = failed | failures
            if failures:
                keep = np.ones(len(lines), bool)
                for position in sorted(failures):
                    file.reject(lines[position], failures[position])
                    keep[position] = False
                lines = list(compress(lines, keep))
                texts = [list(compress(cells, keep)) for cells in texts]
                values = [column[keep] for column in values]
                times = list(compress(times, keep))
            self.times.extend(times)
            if lines:
                self.places.extend(file.path, lines, file.skipped_lines)
                file.skipped_lines.clear()
            for builder, cells in zip(builders, texts, strict=True):
                builder.extend(cells, strip and builder is not self.streams, asked.missing)
            for stored, column in zip(self.numbers.values(), values, strict=True):
                stored.frombytes(column.tobytes())

    def _bad_times(self, cells: Sequence[str]) -> dict[int, BadRow]:
        return {
            row: bad_time(str(self._columns.time), cell)
            for row, cell in enumerate(cells if self._columns.strict_time else ())
            if is_bad_time(cell)
        }


def read_table(
    path: Path | str,
    *,
    text: Sequence[str] = (),
    numbers: Sequence[str] = (),
    optional: Collection[str] = (),
    paths: Collection[str] = (),
    missing: Collection[str] = (),
    time: str | None = None,
    strict_time: bool = False,
    day_first: bool | None = None,
    timing: Timing | None = None,
    lists: Collection[str] = (),
    growing: bool = False,
    unread: Collection[str] = (),
    tidy: bool = False,
    exact_json: bool = False,
) -> Table:
    """Reads the named columns. The arguments up to `lists` are those of Columns.

    `growing` is for a device's live file: bad rows and an unfinished last line are counted in
    `skipped`. Otherwise the first bad row is an error. `unread` columns only help to find the
    header. `tidy` takes blank lines and outer spaces from plain text, as from any table.
    `exact_json` leaves them on JSON strings, as they are part of a prompt.
    """
    required = [name for name in dict.fromkeys([*unread, *text, *numbers]) if name not in optional]
    names = tuple(text), tuple(numbers), tuple(optional), tuple(paths)
    asked = Columns(*names, tuple(missing), time, strict_time, day_first, lists=tuple(lists))
    builder = _TableBuilder(asked)
    present = set(required)
    skipped: Counter[str] = Counter()
    first_error, is_media = None, False
    for file, source in (_growing_sources if growing else sources)(Path(path), required):
        if isinstance(source, PlainText):
            if numbers:
                raise EdgeflError(
                    f"{file.path} has no header with the columns {listed(required)}. Add one."
                )
            source.keeps_blank_lines = not tidy
        if isinstance(source, MediaFiles) and paths:
            source.take_names([*text, *numbers])
            is_media = True
        if source:
            header = ColumnNames(file.path, source.names)
            present.update(name for name in optional if name in header)
            is_exact = exact_json and isinstance(source, JsonLines)
            builder.add_file(file, source, tidy if isinstance(source, PlainText) else not is_exact)
        skipped += file.skipped
        first_error = first_error or file.first_error
    rows = builder.places.rows
    bad = skipped.total() - skipped[HALF_WRITTEN]
    if bad > max(MAX_BAD_ROWS, MAX_BAD_SHARE * (rows + bad)) or (bad and not rows):
        raise EdgeflError(f"{first_error} Of {rows + bad:,} rows, {bad:,} cannot be read.")
    # Beside a table of paths lie the files that it names.
    if (is_media or not paths) and (others := passed_over(Path(path), required)):
        skipped[PASSED_OVER] = len(others)
    times = builder.times.finish() if time else None
    if (doubt := builder.times.doubt) and doubt.is_mixed and strict_time and not growing:
        order = "day" if doubt.day_first else "month"
        why = "the other dates have" if day_first is None else "data.day_first puts"
        raise EdgeflError(
            f"{builder.places.describe(doubt.row)}: {why} the {order} first, and this date in "
            f"column {shown(str(time))} cannot. Write all dates one way, as in 2024-03-01."
        )
    table = Table(
        rows,
        {name: column.finish() for name, column in builder.text.items() if name in present},
        {
            name: np.frombuffer(column, np.float32)
            for name, column in builder.numbers.items()
            if name in present
        },
        dict(skipped),
        builder.places,
        growing,
        times,
        timing,
        doubt,
        builder.streams.finish() if builder.streams and rows else None,
    )
    return with_cells_filled(table)


def usable_names(source: Source, lists: Collection[str] = ()) -> list[str]:
    nested = source.lists | source.objects if isinstance(source, JsonLines) else set()
    nested |= source.lists if isinstance(source, Parquet) else set()
    unusable = {*nested, "", STREAM_KEY} - {*lists}
    return [name for name in dict.fromkeys(source.names) if name not in unusable]


def first_rows(
    path: Path, wanted: Collection[str] = (), lists: Collection[str] = ()
) -> dict[str, list[str]]:
    """The cells that are not empty in the first rows of each named column."""
    file, source = next(sources(path, wanted))
    file.skips_bad_rows = True
    _keep_lists(source, lists := [n for n in source.names if folded(n) in map(folded, lists)])
    sample: dict[str, list[str]] = {name: [] for name in usable_names(source, lists)}
    rows = 0
    positions = {name: position for position, name in enumerate(source.names)}
    for lines, columns in source.batches([positions[name] for name in sample]):
        for kept, cells in zip(sample.values(), columns, strict=True):
            kept += filter(None, map(str.strip, cells[: SAMPLE_ROWS - rows]))
        if (rows := rows + len(lines)) >= SAMPLE_ROWS:
            break
    return sample


def kind_of(cells: Sequence[str]) -> Literal["number", "text"]:
    """By majority, so that one bad cell is reported and does not turn its column to text."""
    known = [cell for cell in map(str.lower, cells) if cell not in EMPTY_WORDS]
    numbers = sum(is_number(cell) or cell in TRUTH_VALUES for cell in known)
    return "number" if 2 * numbers > len(known) else "text"


def column_kinds(
    path: Path | str, wanted: Collection[str] = (), lists: Collection[str] = ()
) -> dict[str, Literal["number", "text"]]:
    """The header's names in order. Those in `wanted` help find it, and keep their spelling."""
    path = Path(path)
    if is_plain_text(path, wanted):
        return {"text": "text"}
    sample = first_rows(path, wanted, lists)
    names = list(sample)
    header = ColumnNames(path, names)
    asked = {names[header.position(name)]: name for name in wanted if name in header}
    return {asked.get(name, name): kind_of(cells) for name, cells in sample.items()}
