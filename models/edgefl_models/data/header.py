"""Which delimiter a table uses, and which of its lines is the header."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from edgefl_models.data.lines import MAX_COLUMNS, MAX_ROW_CHARACTERS
from edgefl_models.data.names import COUNTER_NAME, folded
from edgefl_models.data.numbers import EMPTY_WORDS, is_number
from edgefl_models.data.timestamps import is_time

SAMPLE_LINES = 300
# Stands in for the delimiter of a table with one column, whose cells may hold commas.
NO_DELIMITER = "\x1f"

# The lines that InfluxDB and Campbell loggers write above a header, as wide as it is.
ANNOTATION = re.compile(r'"?(#(group|datatype|default)|TOA5)"?[,;\t]')

_DELIMITERS = "\t;,|"
_USUAL_NAMES = {"text", "sentence", "source", "label", "intent", "target", "score"}
_NAME = re.compile(r"[^\W\d][\w.%/()\[\]°²^-]*( [\w.%/()\[\]°²^-]+){0,2}(?<!\.)")

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))


class TableHeader(NamedTuple):
    """A line that may be a table's header. `regularity` is the share of the rows as wide."""

    delimiter: str
    line: int
    names: list[str]
    regularity: float = 1.0
    recurs: bool = False
    unit_rows: int = 0  # lines right below it that describe the columns

    def has(self, wanted: Collection[str]) -> bool:
        return set(map(folded, wanted)) <= set(map(folded, self.names))

    @property
    def looks_named(self) -> bool:
        names = [name for name in self.names if name]
        return 2 * sum(bool(_NAME.fullmatch(name)) for name in names) > len(names)


def _rows(lines: list[str], delimiter: str) -> Iterator[TableHeader]:
    reader = csv.reader(
        (line.replace("\0", "") + "\n" for line in lines),
        delimiter=delimiter,
        skipinitialspace=True,
    )
    try:
        for cells in reader:
            if any(names := [cell.strip() for cell in cells[: MAX_COLUMNS + 1]]):
                yield TableHeader(delimiter, reader.line_num, names)
    except csv.Error:
        return


def _row_lines(lines: list[str], start: int) -> list[str]:
    """One line, or the few that a spreadsheet's wrapped heading takes."""
    for end in range(start + 1, start + 5):
        if "".join(lines[start:end]).count('"') % 2 == 0:
            return lines[start:end]
    return [lines[start]]


def _naming(lines: list[str], wanted: Collection[str]) -> TableHeader | None:
    """The first row that names every wanted column."""
    for start in range(len(lines)):
        own = _row_lines(lines, start)
        rows = [row for mark in _DELIMITERS for row in islice(_rows(own, mark), 1)]
        if found := [row for row in rows if row.has(wanted)]:
            widest = max(found, key=lambda row: len(row.names))
            delimiter = widest.delimiter if len(widest.names) > 1 else NO_DELIMITER
            header = TableHeader(delimiter, start + widest.line, widest.names)
            if len(set(wanted)) > 1 or not _is_data(header, lines, *set(wanted)):
                return header
    return None


def _is_data(row: TableHeader, lines: list[str], name: str) -> bool:
    """One name proves little inside a table: "text" may be a label there."""
    rows = _rows(lines, row.delimiter) if row.line > 1 and len(row.names) > 1 else ()
    alike = [other for other in rows if _width(other) == _width(row) and other.names != row.names]
    if not any(other.line == row.line - 1 for other in alike):
        return False
    column = list(map(folded, row.names)).index(folded(name))
    return not row.looks_named or any(other.names[column] == row.names[column] for other in alike)


def _width(row: TableHeader) -> int:
    return max(position for position, name in enumerate(row.names, 1) if name)


def _columns_below(
    row: TableHeader, rows: list[TableHeader]
) -> Iterator[tuple[str, tuple[str, ...]]]:
    below = [other.names for other in rows if other.line > row.line and other.names != row.names]
    wide = (names for names in below if len(names) >= _width(row))
    return zip(row.names, zip(*wide, strict=False), strict=False)


def _recurs(row: TableHeader, rows: list[TableHeader]) -> bool:
    """Labels come again further down their column; names do not."""
    return any(name and cells.count(name) > 1 for name, cells in _columns_below(row, rows))


def _stands_out(row: TableHeader, rows: list[TableHeader]) -> bool:
    """Whether one of its cells is a stranger to a column of numbers or of labels."""
    return any(
        (all(map(is_number, cells)) or 3 * len(set(cells)) <= len(cells))
        and not (is_number(name) or name in cells)
        for name, cells in _columns_below(row, rows)
    )


def _by_shape(lines: list[str], delimiter: str) -> TableHeader | None:
    """The first row that fills the table's width, unless it reads like a title."""
    rows = list(_rows(lines, delimiter))
    widths = Counter(map(_width, rows))
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    full = [row for row in rows if sum(map(bool, row.names)) >= max(2, width - 1)][:10]
    if width < 2 or not full:
        return None
    named = [r for r in full if r.looks_named and _width(r) >= width and not _recurs(r, rows)]
    filled = {row.line for row in rows}
    after_blank = [r for r in named if r.line - 1 not in filled and _stands_out(r, rows)]
    usual = [r for r in named if len(_USUAL_NAMES.intersection(map(folded, r.names))) > 1]
    header = (usual or after_blank[-1:] or named or full)[0]
    table = [row for row in rows if row.line >= header.line]
    regular = sum(len(row.names) == len(header.names) or _width(row) == width for row in table)
    return header._replace(regularity=regular / len(rows), recurs=_recurs(header, rows))


def find_header(lines: list[str], wanted: Collection[str] = ()) -> TableHeader | None:
    """None if every line is blank."""
    lines = ["" if ANNOTATION.match(line) else line for line in lines]
    header = _header_row(lines, wanted)
    if header is None or header.delimiter == NO_DELIMITER:
        return header
    below = [row for row in _rows(lines, header.delimiter) if row.line > header.line]
    if _has_row_names(header, below, quoted=lines[header.line - 1].startswith('"')):
        return header._replace(names=["", *header.names], regularity=1.0)
    units = list(takewhile(lambda row: _holds_units(row, below), below[:3]))
    return header._replace(unit_rows=units[-1].line - header.line) if units else header


def _has_row_names(header: TableHeader, below: list[TableHeader], quoted: bool) -> bool:
    """R gives each row a name, and that column no heading."""
    first = [row.names[0] for row in below]
    width = len(header.names) + 1
    # Under a heading for the numbers, the further cell comes from a stray delimiter.
    counts = all(map(str.isdigit, first)) and not COUNTER_NAME.fullmatch(folded(header.names[0]))
    return (
        len(set(first)) == len(first) > 2
        and (quoted or (counts and first[:3] == ["1", "2", "3"]))
        and all(len(row.names) == width for row in below[:-1])
        and any(_width(row) == width for row in below)
    )


def _holds_units(row: TableHeader, rows: list[TableHeader]) -> bool:
    """Whether it has only words that no row repeats, and some stand over columns of numbers."""
    if any(is_number(cell) or is_time(cell) for cell in row.names):
        return False
    if set(row.names) - {""} == {"-"}:
        return True
    columns = [(name, cells[2:]) for name, cells in _columns_below(row, rows) if name]
    over_numbers = [
        name
        for name, cells in columns
        if name.lower() not in EMPTY_WORDS and 2 * sum(map(is_number, cells)) > len(cells)
    ]
    is_plain = len(over_numbers) > 1 or len(over_numbers) == len(columns) > 0
    is_bracketed = any(name[0] in "[(" for name in over_numbers)
    return (is_plain or is_bracketed) and not any(name in cells for name, cells in columns)


def _header_row(lines: list[str], wanted: Collection[str]) -> TableHeader | None:
    named = _naming(lines, wanted) if wanted else None
    if named and len(named.names) > 1:
        return named
    shapes = [shape for mark in _DELIMITERS if (shape := _by_shape(lines, mark))]
    best = max(shapes, key=lambda shape: (shape.looks_named, shape.regularity), default=None)
    if named:
        # A title may be the very name of the one column that is wanted.
        return best if best and best.has(wanted) and best.regularity > 0.5 else named
    first = next(_rows(lines, NO_DELIMITER), None)
    if best is None or (first and first.looks_named and not best.looks_named and best.line > 1):
        return first
    return best


def lacks_header(header: TableHeader) -> bool:
    """Whether it is a row of data. Columns numbered 0, 1, 2 and so on do count as named."""
    numbers = [name for name in header.names if is_number(name)]
    counted = len(numbers) > 2 and any(
        numbers == [str(start + step) for step in range(len(numbers))] for start in (0, 1)
    )
    return not counted and (header.recurs or 2 * len(numbers) >= len(header.names))
