"""Rows given in Python, read as a file's rows would be."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from edgefl_models.data import Table, TextColumn
from edgefl_models.data.table import Places
from edgefl_models.errors import EdgeflError
from edgefl_models.tasks.base import Columns


class _Numbered(Places):
    def describe(self, row: int) -> str:
        return f"Row {row + 1}"


def table_of(rows: Sequence[Mapping[str, object]], columns: Columns, *, strip: bool) -> Table:
    def cells(name: str) -> list[object]:
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping) or name not in row:
                raise EdgeflError(f'Row {number} has no "{name}". Give each row as a dict with it.')
        return [row[name] for row in rows]

    text = {
        name: _text_column(cells(name), strip)
        for name in columns.text
        if name not in columns.optional or any(name in row for row in rows)
    }
    numbers = {
        name: np.array([_number(*each, name) for each in enumerate(cells(name), 1)], np.float32)
        for name in columns.numbers
    }
    return Table(len(rows), text, numbers, {}, _Numbered())


def _text_column(cells: list[object], strip: bool) -> TextColumn:
    texts = ("" if cell is None else str(cell) for cell in cells)
    known: dict[str, int] = {}
    codes = [known.setdefault(text.strip() if strip else text, len(known)) for text in texts]
    return TextColumn(np.array(codes, np.intp), list(known))


def _number(row: int, cell: object, name: str) -> float:
    if cell is None or cell == "":
        return math.nan
    try:
        return float(cell)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        raise EdgeflError(f'Row {row}: "{name}" holds {cell!r:.40}, not a number.') from None
