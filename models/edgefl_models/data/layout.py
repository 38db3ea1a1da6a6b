"""Which delimiter a table uses, and which of its lines is the header."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from edgefl_models.data.lines import MAX_ROW_CHARACTERS
from edgefl_models.data.names import folded
from edgefl_models.data.numbers import is_number

MAX_HEADER_LINE = 100
SAMPLE_LINES = 300
# Stands in for the delimiter of a table with one column, whose cells may hold commas.
NO_DELIMITER = "\x1f"

_DELIMITERS = "\t;,|"
_NAME = re.compile(r"[^\W\d][\w.%/()\[\]°²^-]*( [\w.%/()\[\]°²^-]+){0,2}(?<!\.)")

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))


class Layout(NamedTuple):
    """`line` is the header's, and `regularity` the share of the rows that are as wide."""

    delimiter: str
    line: int
    names: list[str]
    regularity: float = 1.0

    @property
    def looks_named(self) -> bool:
        names = [name for name in self.names if name]
        return 2 * sum(bool(_NAME.fullmatch(name)) for name in names) > len(names)


def _rows(lines: list[str], delimiter: str) -> Iterator[Layout]:
    reader = csv.reader(
        (line.replace("\0", "") for line in lines), delimiter=delimiter, skipinitialspace=True
    )
    try:
        for cells in reader:
            if any(names := [cell.strip() for cell in cells]):
                yield Layout(delimiter, reader.line_num, names)
    except csv.Error:
        return


def _naming(lines: list[str], wanted: Collection[str]) -> Layout | None:
    """The first line that names every wanted column."""
    needed = set(map(folded, wanted))
    for number, line in enumerate(lines[:MAX_HEADER_LINE], 1):
        rows = [row for mark in _DELIMITERS for row in _rows([line], mark)]
        found = [row for row in rows if needed <= set(map(folded, row.names))]
        if found:
            widest = max(found, key=lambda row: len(row.names))
            delimiter = widest.delimiter if len(widest.names) > 1 else NO_DELIMITER
            return Layout(delimiter, number, widest.names)
    return None


def _width(row: Layout) -> int:
    return max(position for position, name in enumerate(row.names, 1) if name)


def _by_shape(lines: list[str], delimiter: str) -> Layout | None:
    """The first row that fills the table's width, unless it reads like a title."""
    rows = list(_rows(lines, delimiter))
    widths = Counter(map(_width, rows))
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    full = [
        row
        for row in rows
        if row.line <= MAX_HEADER_LINE and sum(map(bool, row.names)) >= max(2, width - 1)
    ]
    if width < 2 or not full:
        return None
    header = next((row for row in full if row.looks_named and _width(row) >= width), full[0])
    above = [row for row in full if row.line < header.line]
    if len(above) > 8 or _cells_below(rows, header) & set(filter(None, header.names)):
        header = full[0]
    regular = sum(len(row.names) == len(header.names) or _width(row) == width for row in rows)
    return header._replace(regularity=regular / len(rows))


def _cells_below(rows: list[Layout], header: Layout) -> set[str]:
    below = [row.names for row in rows if row.line > header.line and row.names != header.names]
    return {cell for names in below for cell in names}


def find_layout(lines: list[str], wanted: Collection[str] = ()) -> Layout | None:
    """None if every line is blank."""
    if wanted and (named := _naming(lines, wanted)):
        return named
    first = next(_rows(lines, NO_DELIMITER), None)
    shapes = [shape for mark in _DELIMITERS if (shape := _by_shape(lines, mark))]
    best = max(shapes, key=lambda shape: (shape.looks_named, shape.regularity), default=None)
    if best is None or (first and first.looks_named and not best.looks_named and best.line > 1):
        return first
    return best


def lacks_header(layout: Layout) -> bool:
    """Whether it is a row of data. Columns numbered 0, 1, 2 and so on do count as named."""
    numbers = [name for name in layout.names if is_number(name)]
    counted = len(numbers) > 2 and any(
        numbers == [str(start + step) for step in range(len(numbers))] for start in (0, 1)
    )
    return 2 * len(numbers) >= len(layout.names) and not counted
