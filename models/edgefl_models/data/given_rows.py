"""Rows given in Python, read as a file's rows would be."""

import math
from collections.abc import Mapping, Sequence
from os import PathLike

import numpy as np

from edgefl_models.data.json_lines import MAX_DEPTH
from edgefl_models.data.lines import is_damaged
from edgefl_models.data.lists import list_cell
from edgefl_models.data.media import inline
from edgefl_models.data.numbers import EMPTY_WORDS, LARGEST, TRUTH_VALUES, missing_numbers
from edgefl_models.data.table import Columns, Places, Table, TextColumn, TextColumnBuilder
from edgefl_models.data.times import with_cells_filled
from edgefl_models.data.timestamps import TimeColumnBuilder, bad_time, is_bad_time
from edgefl_models.errors import EdgeflError


class _Numbered(Places):
    def describe(self, row: int) -> str:
        return f"Row {row + 1}"


def flattened(row: Mapping[str, object], depth: int = MAX_DEPTH) -> dict[str, object]:
    """The row, and each key of a dict inside it as "dict.key"."""
    inner = {
        f"{name}.{key}": cell
        for name, value in row.items()
        if depth and isinstance(value, Mapping)
        for key, cell in flattened(value, depth - 1).items()
    }
    return {**inner, **row}


def table_of(rows: Sequence[Mapping[str, object]], columns: Columns, *, strip: bool) -> Table:
    if any("." in name for name in (*columns.text, *columns.numbers, columns.time or "")):
        rows = [flattened(row) if isinstance(row, Mapping) else row for row in rows]

    def cells(name: str) -> list[object]:
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping) or name not in row:
                raise EdgeflError(f'Row {number} has no "{name}". Give each row as a dict with it.')
        found = [row[name] for row in rows]
        if name in columns.lists:
            found = [list_cell(cell) if _is_list(cell) else cell for cell in found]
        if name in columns.paths:
            found = [_file(*each, name) for each in enumerate(found, 1)]
        if columns.missing:
            return [None if str(cell).strip() in columns.missing else cell for cell in found]
        return found

    text = {
        name: _text_column(cells(name), name, strip)
        for name in columns.text
        if name not in columns.optional or any(isinstance(r, Mapping) and name in r for r in rows)
    }
    numbers = {
        name: np.array([_number(*each, name) for each in enumerate(cells(name), 1)], np.float32)
        for name in columns.numbers
    }
    for values in numbers.values() if columns.missing else ():
        values[np.isin(values, missing_numbers(columns.missing))] = math.nan
    times = None
    if columns.time:
        written = [str(row.get(columns.time)) for row in rows]
        for number, cell in enumerate(written if columns.timing else (), 1):
            if is_bad_time(cell):
                raise EdgeflError(f"Row {number}: {bad_time(columns.time, cell).message}")
        (clock := TimeColumnBuilder(columns.day_first)).extend(written)
        times = clock.finish()
    table = Table(len(rows), text, numbers, {}, _Numbered(), times=times, timing=columns.timing)
    return with_cells_filled(table)


def _is_list(cell: object) -> bool:
    return isinstance(cell, list | tuple | np.ndarray)


def _file(row: int, cell: object, name: str) -> object:
    if isinstance(cell, bytes | bytearray | memoryview):
        return inline(bytes(cell))
    if cell is None or isinstance(cell, str | PathLike | int | float):
        return cell
    raise EdgeflError(
        f'Row {row}: "{name}" is of the type {type(cell).__name__}. Give the path of a file, or '
        "its bytes."
    )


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
    if cell is None or (isinstance(cell, str) and cell.strip().lower() in EMPTY_WORDS):
        return math.nan
    if isinstance(cell, str):
        cell = TRUTH_VALUES.get(cell.strip().lower(), cell)
    try:
        value = float(cell)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        raise EdgeflError(f'Row {row}: "{name}" holds {cell!r:.40}, not a number.') from None
    if abs(value) > LARGEST:
        raise EdgeflError(f'Row {row}: "{name}" holds {cell!r:.40}, too large for a 32-bit float.')
    return value
