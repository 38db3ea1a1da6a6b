"""Times as loggers write them, and the order that they give to a series."""

import math
import re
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

_CLOCK = r"(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?"
_DATE = r"(?:(\d{4})[-/.](\d\d?)[-/.](\d\d?)|(\d\d?)\.(\d\d?)\.(\d{4}))"
_READABLE = re.compile(rf"{_DATE}(?:[T ]{_CLOCK} ?(?:Z|UTC|([+-])(\d\d):?(\d\d)?)?)?")
# Some of these, such as 01/02/2024 or a time of day, do not say when they were.
_TIME = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    r"|\d\d?[- ][a-z]{3,9}[- ]\d{2,4}|[a-z]{3,9} \d\d?, \d{4})"
    rf"(,?[T ]{_CLOCK}.{{0,10}})?|{_CLOCK}( ?[ap]m)?",
    re.IGNORECASE,
)


def is_time(cell: str) -> bool:
    return _TIME.fullmatch(cell) is not None


def seconds(cell: str) -> float:
    """A number, or a date as seconds since 1970. NaN for anything else."""
    with suppress(ValueError):
        if not (found := _READABLE.fullmatch(cell.strip())):
            value = float(cell.replace(",", "."))
            return value if math.isfinite(value) else math.nan
        parts = found.groups("0")
        year, month, day = map(int, parts[:3] if found[1] else parts[5:2:-1])
        hour, minute, second, sign, zone_hours, zone_minutes = parts[6:]
        zone = (60 * int(zone_hours) + int(zone_minutes)) * (-1 if sign == "-" else 1)
        midnight = datetime(year, month, day, tzinfo=timezone.utc).timestamp()
        minutes = 60 * int(hour) + int(minute) - zone
        return midnight + 60 * minutes + float(second.replace(",", "."))
    return math.nan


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
