"""Numbers as people and spreadsheets write them."""

import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from edgefl_models.data.lines import BadRow, shown

LARGEST = float(np.finfo(np.float32).max)
FAR_SPREADS = 1e6
EMPTY_WORDS = frozenset(("", "nan", "-nan", "na", "n/a", "#n/a", "<na>", "null", "none", "?", "-"))
MISSING_CODE = re.compile(r"-99+(\.9+)?|999+(\.9+)?|-?32767|-32768|65535|-127")
TRUTH_VALUES = {"true": "1", "false": "0"}
_PLAIN = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_GROUPED = re.compile(r"([+-]?[1-9]\d{0,2}([.,'\u2019\s])\d{3}(?:\2\d{3})*)(?!\2)([.,]\d+)?")
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")


def _canonical(cell: str) -> str | None:
    # Some loggers end each row with a semicolon, whatever stands between its cells.
    cell = cell.strip().removesuffix(";").replace("\u2212", "-").lower()
    if cell in EMPTY_WORDS:
        return "nan"
    if cell in TRUTH_VALUES:
        return TRUTH_VALUES[cell]
    if _PLAIN.fullmatch(cell):
        return cell.replace(",", ".")
    if grouped := _GROUPED.fullmatch(cell):
        return grouped[1].replace(grouped[2], "") + (grouped[3] or "").replace(",", ".")
    return None


def is_number(cell: str) -> bool:
    """Whether it is written in digits."""
    return _canonical(cell) not in (None, "nan") and any(map(str.isdigit, cell))


def value_of(cell: str) -> float:
    """In full precision, with either mark as the decimal one. NaN if it is no number."""
    return float(_canonical(cell) or "nan")


def missing_numbers(missing: Collection[str]) -> NDArray[np.float32]:
    """A code such as -9999 is missing however it is written."""
    values = [value_of(code) for code in missing if is_number(code)]
    return np.array([value for value in values if abs(value) <= LARGEST], np.float32)


def far_out(values: NDArray[np.floating]) -> NDArray[np.bool_]:
    """Which lie so far from all the others that no measurement gives them."""
    distinct = np.unique(values[np.isfinite(values)]).astype(np.float64)
    edge = max(1, len(distinct) // 20)
    if len(inner := distinct[edge:-edge]) < 2:
        return np.zeros(len(values), bool)
    return np.abs(values - np.median(inner)) > FAR_SPREADS * np.ptp(inner)


def decimal_mark(columns: Sequence[Sequence[str]], delimiter: str) -> str | None:
    """The mark that most of these cells show, or None while none has either."""
    sure = {".": 0, ",": 0}
    unsure = {".": 0, ",": 0}
    among_whole = False
    for column in columns:
        if "." not in (joined := "".join(column)) and "," not in joined:
            continue
        numbers = [cell.strip().removesuffix(";") for cell in column if is_number(cell)]
        whole = sum(cell.lstrip("+-").isdigit() for cell in numbers)
        among_whole |= "," in joined and 10 * whole > len(numbers)
        for cell in numbers:
            if either := _EITHER_WAY.fullmatch(cell):
                unsure[either[1]] += 1
            elif (last := max(cell.rfind("."), cell.rfind(","))) >= 0:
                # A mark that comes twice separates thousands, which leaves the other.
                is_point = (cell[last] == ".") == (cell.count(cell[last]) == 1)
                sure["." if is_point else ","] += 1
    if any(sure.values()):
        return "," if sure[","] > sure["."] else "."
    if any(unsure.values()):
        return "," if delimiter == ";" and not among_whole else "."
    return None


def _parse(cell: str, name: str, mark: str) -> float:
    def bad(cause: str, message: str) -> BadRow:
        return BadRow(cause, f"column {shown(name)} holds {shown(cell)}, {message}")

    canonical = _canonical(cell)
    if canonical is None:
        raise bad("not a number", "not a number. Fix the cell or remove the row.")
    either = _EITHER_WAY.fullmatch(cell.strip().removesuffix(";").replace("\u2212", "-"))
    if either and either[1] != mark:
        fraction, whole = either[0].replace(either[1], mark), either[0].replace(either[1], "")
        advice = f"Write {fraction} for a fraction, or {whole} for thousands."
        raise bad("ambiguous number", f'and its "{either[1]}" is ambiguous. {advice}')
    if abs(value := float(canonical)) > LARGEST:
        raise bad("number too large", "too large for a 32-bit float. Fix the cell or rescale it.")
    return value


def parse_numbers(
    cells: Sequence[str], name: str, mark: str, missing: Collection[str] = ()
) -> tuple[NDArray[np.float32], dict[int, BadRow]]:
    """The cells' values, and by position those that have none."""
    if missing:
        values, failures = parse_numbers(
            ["" if cell.strip() in missing else cell for cell in cells], name, mark
        )
        values[np.isin(values, missing_numbers(missing))] = math.nan
        return values, failures
    joined = "\t".join(cells)
    if "_" not in joined and (mark == "." or "." not in joined):
        pointed = cells if mark == "." else joined.replace(",", ".").split("\t")
        with suppress(ValueError):
            filled = pointed if all(pointed) else [cell or "nan" for cell in pointed]
            quick = np.fromiter(map(float, filled), np.float64)
            if len(quick) == len(cells) and not (np.abs(quick) > LARGEST).any():
                return quick.astype(np.float32), {}
    values, failures = np.full(len(cells), math.nan, np.float32), {}
    for position, cell in enumerate(cells):
        try:
            values[position] = _parse(cell, name, mark)
        except BadRow as bad:
            failures[position] = bad
    return values, failures
