"""Rows given in Python, read as a file's rows would be."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from edgefl_models.data.lines import is_damaged
from edgefl_models.data.numbers import LARGEST
from edgefl_models.data.table import Columns, Places, Table, TextColumn, TextColumnBuilder
from edgefl_models.errors import EdgeflError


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
        name: _text_column(cells(name), name, strip)
        for name in columns.text
        if name not in columns.optional or any(isinstance(r, Mapping) and name in r for r in rows)
    }
    numbers = {
        name: np.array([_number(*each, name) for each in enumerate(cells(name), 1)], np.float32)
        for name in columns.numbers
    }
    return Table(len(rows), text, numbers, {}, _Numbered())


def _text_column(cells: list[object], name: str, strip: bool) -> TextColumn:
    column = TextColumnBuilder()
    column.extend([_text(*each, name) for each in enumerate(cells, 1)], strip)
    return column.finish()


def _text(row: int, cell: object, name: str) -> str:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):  # as pandas leaves a gap
        return ""
    text = str(cell).lower() if isinstance(cell, bool) else str(cell)
    if isinstance(cell, bytes | list | tuple | dict):
        raise EdgeflError(f'Row {row}: "{name}" holds {cell!r:.40}, not a text. Give a string.')
    if is_damaged(text):
        raise EdgeflError(f'Row {row}: "{name}" holds a zero byte or broken Unicode. Remove it.')
    return text.replace("\r\n", "\n")


def _number(row: int, cell: object, name: str) -> float:
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        return math.nan
    try:
        value = float(cell)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        raise EdgeflError(f'Row {row}: "{name}" holds {cell!r:.40}, not a number.') from None
    if abs(value) > LARGEST:
        raise EdgeflError(f'Row {row}: "{name}" holds {cell!r:.40}, too large for a 32-bit float.')
    return value
