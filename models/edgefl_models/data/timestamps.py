"""Times as loggers write them."""

import math
import re
from array import array
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgefl_models.data.lines import BadRow, shown
from edgefl_models.data.numbers import EMPTY_WORDS

EARLIEST_EPOCH = 5e8  # a smaller number counts something else, such as cycles or uptime

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
# Hours from UTC. Where a name has several meanings, only its steps matter.
_ZONES = {
    **dict.fromkeys(("z", "utc", "gmt", "wet"), 0),
    **{"bst": 1, "west": 1, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "msk": 3, "ist": 5.5},
    **{"jst": 9, "aest": 10, "aedt": 11, "nzst": 12, "nzdt": 13},
    **{"est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7},
}
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_MONTH = rf"(?:{'|'.join(_MONTHS)})[a-z]*"
_PART = rf"(\d{{1,4}}|{_MONTH})"
_CLOCK = r"(\d\d?)[:.-](\d\d)(?:[:.-](\d\d(?:[.,]\d+)?))? ?([ap]m)?"
_ZONE = rf" ?({'|'.join(_ZONES)})?(?:([+-])(\d\d?):?(\d\d)?(?: [a-z]{{3,4}})?)?(?:\[[\w/+-]+\])?"
_MOMENT = re.compile(
    rf"{_WEEKDAY}{_PART}([-/. ]){_PART},?\2(\d{{1,4}})(?:,?[t _:]{_CLOCK}{_ZONE})?"
)
# Other orders of the same parts, and how to write each as _MOMENT takes it.
_REWRITES = (
    (rf"{_WEEKDAY}({_MONTH}) (\d\d?) ([\d:.]+(?: [a-z]+)?) (\d{{4}})", r"\1 \2 \4 \3"),
    (r"((?:19|20)\d\d)(\d\d)(\d\d)[t _-]?(\d\d):?(\d\d):?(\d\d)(.*)", r"\1-\2-\3 \4:\5:\6\7"),
    (r"((?:19|20)\d\d)(\d\d)(\d\d)[t _-]?(\d\d):?(\d\d)", r"\1-\2-\3 \4:\5"),
)
_REWRITTEN = [(re.compile(pattern), template) for pattern, template in _REWRITES]
_BARE_DAY = re.compile(r"((?:19|20)\d\d)(\d\d)(\d\d)")
_HAS_TWO_READINGS = re.compile(r"^\s*(?:[a-zA-Z]+,? )?(\d\d?[-/]|(19|20)\d{6}\s*$)", re.MULTILINE)
# These do not say when they were.
_VAGUE = re.compile(r"\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([ap]m)?|\d{4}-\d\d-\d\d[t ]\d.{0,30}")
_EPOCH_DAY = date(1970, 1, 1).toordinal()
_MAX_CHARACTERS = 80


def is_time(cell: str) -> bool:
    """Whether it is written as a date or as a time of day."""
    cell = cell.lower()
    is_date = _MOMENT.fullmatch(cell) or (not cell.isdigit() and _rewritten(cell))
    return bool(_VAGUE.fullmatch(cell) or (is_date and has_time(cell)))


def has_time(cell: str) -> bool:
    """Whether it is a date or a number, by which rows can be ordered."""
    return not all(map(math.isnan, readings(cell)))


def is_bad_time(cell: str) -> bool:
    """An empty cell is none. pandas writes one as NaT."""
    return not has_time(cell) and cell.strip().lower() not in (*EMPTY_WORDS, "nat")


def bad_time(name: str, cell: str) -> BadRow:
    advice = "not a time. Write a number, or a date as in 2024-03-01 14:30:00."
    return BadRow("not a time", f"column {shown(name)} holds {shown(cell)}, {advice}")


def readings(cell: str) -> tuple[float, float]:
    """Its seconds with the day first, and with the month. 20240301 is a date, and a number."""
    first = _seconds(cell, False)
    return first, _seconds(cell, True) if _HAS_TWO_READINGS.match(cell) else first


def _rewritten(cell: str) -> re.Match[str] | None:
    for pattern, template in _REWRITTEN:
        if found := pattern.fullmatch(cell):
            return _MOMENT.fullmatch(found.expand(template))
    return None


def _seconds(cell: str, second_reading: bool) -> float:
    """A number, or a date as seconds since 1970. NaN for anything else."""
    cell = " ".join(cell.lower().split())
    with suppress(ValueError):
        if len(cell) > _MAX_CHARACTERS:
            return math.nan
        if not second_reading and (bare := _BARE_DAY.fullmatch(cell)):
            return _midnight(*bare.groups())
        if found := _MOMENT.fullmatch(cell) or _rewritten(cell):
            with suppress(ValueError):
                return _moment(found, month_first=second_reading)
        value = float(cell.replace(",", "."))
        while 1e11 <= value < 1e20:  # milliseconds since 1970, or finer
            value /= 1000
        return value if math.isfinite(value) else math.nan
    return math.nan


def _moment(found: re.Match[str], month_first: bool) -> float:
    day, mark, month, year, hour, minute, second, half, zone, sign, *offset = found.groups("0")
    if day.isdigit() and len(day) == 4:
        year, day = day, year
    elif day.isalpha() or (month_first and mark != "." and month.isdigit()):
        day, month = month, day
    # Without a time of day, 10.2.24 is more often a version than a date.
    if len(year) == 2 and (mark in "/-" or found[5] or month.isalpha()):
        year = ("19" if year >= "69" else "20") + year
    if len(year) != 4 or int(hour) > 24 or int(minute) > 59:
        return math.nan
    hours = int(hour) % 12 + 12 * (half == "pm") if half != "0" else int(hour)
    ahead = (60 * int(offset[0]) + int(offset[1])) * (-1 if sign == "-" else 1)
    minutes = 60 * (hours - _ZONES.get(zone, 0)) + int(minute) - ahead
    return _midnight(year, month, day) + 60 * minutes + float(second.replace(",", "."))


@lru_cache(maxsize=256)
def _midnight(year: str, month: str, day: str) -> float:
    number = _MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month)
    return 86400.0 * (date(int(year), number, int(day)).toordinal() - _EPOCH_DAY)


class DateDoubt(NamedTuple):
    """A row whose date the other rows do not explain."""

    row: int
    day_first: bool  # how the file was read
    is_mixed: bool  # this row can only be read the other way; else every row can be read both ways


class TimeColumnBuilder:
    """Times that are still being read. Only all of them show what 01/02/2024 means."""

    def __init__(self, day_first: bool | None = None) -> None:
        self._day_first = day_first
        self._readings = array("d"), array("d")
        self.doubt: DateDoubt | None = None

    def extend(self, cells: Sequence[str]) -> None:
        times = [_seconds(cell, False) for cell in cells]
        self._readings[0].fromlist(times)
        if _HAS_TWO_READINGS.search("\n".join(cells)):
            times = [_seconds(cell, True) for cell in cells]
        self._readings[1].fromlist(times)

    def finish(self) -> NDArray[np.float64]:
        """The wrong reading has impossible dates, or leaps by a month where a day has passed."""

        def faults(times: NDArray[np.float64]) -> tuple[int, float]:
            known = np.sort(times[np.isfinite(times)])
            return len(times) - len(known), np.diff(known).max(initial=0)

        first, second = (np.frombuffer(each, np.float64) for each in self._readings)
        if np.array_equal(first, second, equal_nan=True):
            return first
        if ((second > 19e6) & (second < 21e6)).any():  # dates, if each can be one
            is_dated = np.array_equal(np.isnan(second), ~(first > EARLIEST_EPOCH))
            return first if is_dated else second
        day_first = faults(first) <= faults(second) if self._day_first is None else self._day_first
        chosen, other = (first, second) if day_first else (second, first)
        if (lost := np.isnan(chosen) & np.isfinite(other)).any():
            self.doubt = DateDoubt(int(lost.argmax()), day_first, is_mixed=True)
        elif self._day_first is None and np.array_equal(np.isnan(first), np.isnan(second)):
            self.doubt = DateDoubt(int((np.abs(first - second) > 0).argmax()), day_first, False)
        return chosen
