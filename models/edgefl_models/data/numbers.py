"""Numbers as people and spreadsheets write them."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from edgefl_models.data.lines import BadRow, shown

LARGEST = float(np.finfo(np.float32).max)
_PLAIN = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_GROUPED = re.compile(r"([+-]?[1-9]\d{0,2}([.,'\u2019\s])\d{3}(?:\2\d{3})*)(?!\2)([.,]\d+)?")
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")


def _canonical(cell: str) -> str | None:
    cell = cell.strip().replace("\u2212", "-")
    if not cell or cell.lower() in ("nan", "-nan"):
        return "nan"
    if _PLAIN.fullmatch(cell):
        return cell.replace(",", ".")
    if grouped := _GROUPED.fullmatch(cell):
        return grouped[1].replace(grouped[2], "") + (grouped[3] or "").replace(",", ".")
    return None


def is_number(cell: str) -> bool:
    return _canonical(cell) not in (None, "nan")


def decimal_mark(columns: Sequence[Sequence[str]], delimiter: str) -> str | None:
    """The mark that most of these cells show, or None while none has either."""
    sure = {".": 0, ",": 0}
    unsure = {".": 0, ",": 0}
    for column in columns:
        if "." not in (joined := "".join(column)) and "," not in joined:
            continue
        for cell in filter(is_number, column):
            if either := _EITHER_WAY.fullmatch(cell.strip()):
                unsure[either[1]] += 1
            elif (last := max(cell.rfind("."), cell.rfind(","))) >= 0:
                # A mark that comes twice separates thousands, which leaves the other.
                is_point = (cell[last] == ".") == (cell.count(cell[last]) == 1)
                sure["." if is_point else ","] += 1
    if any(sure.values()):
        return "," if sure[","] > sure["."] else "."
    if any(unsure.values()):
        return "," if delimiter == ";" else "."
    return None


def _parse(cell: str, name: str, mark: str) -> float:
    def bad(cause: str, message: str) -> BadRow:
        return BadRow(cause, f"column {shown(name)} holds {shown(cell)}, {message}")

    canonical = _canonical(cell)
    if canonical is None:
        raise bad("not a number", "not a number. Fix the cell or remove the row.")
    either = _EITHER_WAY.fullmatch(cell.strip().replace("\u2212", "-"))
    if either and either[1] != mark:
        fraction, whole = either[0].replace(either[1], mark), either[0].replace(either[1], "")
        advice = f"Write {fraction} for a fraction, or {whole} for thousands."
        raise bad("ambiguous number", f'and its "{either[1]}" is ambiguous. {advice}')
    if abs(value := float(canonical)) > LARGEST:
        raise bad("number too large", "too large for a 32-bit float. Fix the cell or rescale it.")
    return value


def parse_numbers(
    cells: Sequence[str], name: str, mark: str
) -> tuple[NDArray[np.float32], dict[int, BadRow]]:
    """The cells' values, and by position those that have none."""
    joined = "\t".join(cells)
    if "_" not in joined and (mark == "." or "." not in joined):
        pointed = cells if mark == "." else joined.replace(",", ".").split("\t")
        with suppress(ValueError):
            filled = pointed if all(pointed) else [cell or "nan" for cell in pointed]
            quick = np.fromiter(map(float, filled), np.float64)
            if len(quick) == len(cells) and not (np.abs(quick) > LARGEST).any():
                return quick.astype(np.float32), {}
    values = np.full(len(cells), math.nan, np.float32)
    failures = {}
    for position, cell in enumerate(cells):
        try:
            values[position] = _parse(cell, name, mark)
        except BadRow as bad:
            failures[position] = bad
    return values, failures
