"""Times as loggers write them, and the order that they give to a series."""

import math
import re
from array import array
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timezone
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgefl_models.data.table import Table

# A step this many times as long as the usual one is a gap.
GAP_STEPS = 10

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_CLOCK = r"(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))? ?([ap]m)?"
_PART = rf"(\d{{1,4}}|(?:{'|'.join(_MONTHS)})[a-z]*)"
_MOMENT = re.compile(
    rf"{_PART}([-/. ]){_PART},?\2(\d{{1,4}})(?:,?[t ]{_CLOCK} ?(?:z|utc|([+-])(\d\d):?(\d\d)?)?)?"
)
# These do not say when they were.
_VAGUE = re.compile(rf"{_CLOCK}|\d\d?/\d\d?/\d\d( {_CLOCK})?|\d{{4}}-\d\d-\d\d[t ]\d.{{0,30}}")


def is_time(cell: str) -> bool:
    cell = cell.lower()
    return bool(_VAGUE.fullmatch(cell) or (_MOMENT.fullmatch(cell) and has_time(cell)))


def has_time(cell: str) -> bool:
    """Whether it is a date or a number, by which rows can be ordered."""
    return not math.isnan(_seconds(cell, False)) or not math.isnan(_seconds(cell, True))


def _seconds(cell: str, month_first: bool) -> float:
    """A number, or a date as seconds since 1970. NaN for anything else."""
    with suppress(ValueError):
        if not (found := _MOMENT.fullmatch(cell.strip().lower())):
            value = float(cell.replace(",", "."))
            return value if math.isfinite(value) else math.nan
        day, mark, month, year, hour, minute, second, half, sign, *zone = found.groups("0")
        if day.isdigit() and len(day) == 4:
            year, day = day, year
        elif day.isalpha() or (month_first and mark != "." and month.isdigit()):
            day, month = month, day
        if len(year) == 4:
            number = _MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month)
            midnight = datetime(int(year), number, int(day), tzinfo=timezone.utc).timestamp()
            hours = int(hour) % 12 + 12 * (half == "pm") if half != "0" else int(hour)
            offset = (60 * int(zone[0]) + int(zone[1])) * (-1 if sign == "-" else 1)
            minutes = 60 * hours + int(minute) - offset
            return midnight + 60 * minutes + float(second.replace(",", "."))
    return math.nan


class TimeColumnBuilder:
    """Times that are still being read. Only all of them show what 01/02/2024 means."""

    def __init__(self) -> None:
        self._readings = array("d"), array("d")  # with the day first, and with the month

    def extend(self, cells: Sequence[str]) -> None:
        times = [_seconds(cell, False) for cell in cells]
        self._readings[0].fromlist(times)
        if re.search(r"^\s*\d\d?[-/]", "\n".join(cells), re.MULTILINE):
            times = [_seconds(cell, True) for cell in cells]
        self._readings[1].fromlist(times)

    def finish(self) -> NDArray[np.float64]:
        """The wrong reading has impossible dates, or leaps by a month where a day has passed."""

        def faults(times: NDArray[np.float64]) -> tuple[int, float]:
            known = np.sort(times[np.isfinite(times)])
            return len(times) - len(known), np.diff(known).max(initial=0)

        return min((np.frombuffer(each, np.float64) for each in self._readings), key=faults)


def filled_forward(times: NDArray[np.float64]) -> NDArray[np.float64]:
    """A row without a time stays with the one before it."""
    known = np.isfinite(times)
    if not known.any():
        return np.zeros_like(times)
    return times[np.maximum.accumulate(np.where(known, np.arange(len(times)), known.argmax()))]


class Recordings(NamedTuple):
    """A table's rows as unbroken series, one after another."""

    order: NDArray[np.intp] | None  # the rows; None while they stand in this order
    breaks: Sequence[int]  # the places in that order at which another series begins

    def rows(self, places: NDArray[np.intp]) -> NDArray[np.intp]:
        return places if self.order is None else self.order[places]

    def ordered(self, column: NDArray[Any]) -> NDArray[Any]:
        return column if self.order is None else column[self.order]


def recordings(table: Table, group: str | None, window: int, gather: bool) -> Recordings:
    """With times, or with `gather`, each group's rows come together, wherever they stand."""
    column = table.text.get(group or "")
    codes = np.zeros(table.rows, np.uint8) if column is None else column.codes
    times = table.times if table.times is not None and np.isfinite(table.times).any() else None
    if times is None and not (gather and table.rows):
        return Recordings(None, sorted({*_changes(codes), *table.gaps}))
    order = np.argsort(codes, kind="stable")
    pieces = np.searchsorted(table.gaps, order, side="right")
    breaks = {*_changes(codes[order]), *_changes(pieces)}
    if times is not None:
        for start, end in pairwise([0, *sorted(breaks), table.rows]):
            own = filled_forward(times[order[start:end]])
            sorting = _sorting(own, window)
            order[start:end], steps = order[start:end][sorting], np.diff(own[sorting])
            usual = np.median(steps[steps > 0]) if (steps > 0).any() else 0
            ends = (steps < 0) | (steps > GAP_STEPS * usual)
            breaks.update((start + 1 + np.flatnonzero(ends)).tolist())
    moved = (order != np.arange(table.rows)).any()
    return Recordings(order if moved else None, sorted(breaks))


def alternates(codes: NDArray[np.integer], window: int) -> bool:
    """Whether values come back, after runs that are too short for a window."""
    runs = 1 + np.count_nonzero(codes[1:] != codes[:-1])
    return bool(runs > 2 * len(np.unique(codes)) and len(codes) < runs * window)


def _changes(values: NDArray[np.integer]) -> list[int]:
    return list((np.flatnonzero(values[1:] != values[:-1]) + 1).tolist())


def _sorting(times: NDArray[np.float64], window: int) -> NDArray[np.intp]:
    """A clock that restarts gives long rising stretches, which sorting would mix."""
    steps = np.diff(times)
    falls, rises = np.count_nonzero(steps < 0), np.count_nonzero(steps > 0)
    if rises >= falls * max(window - 1, 4):
        return np.arange(len(times))
    if falls > 4 * rises:  # newest first, also among equal times
        return len(times) - 1 - np.argsort(times[::-1], kind="stable")
    return np.argsort(times, kind="stable")
