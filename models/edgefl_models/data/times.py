"""The order that times give to a series: its gaps, its repeats, and what is filled in."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from edgefl_models.data.table import PACE_STEPS, Table, Timing

GAP = "gap in time"
REPEATED = "repeated time"
OUT_OF_ORDER = "time out of order"
FILLED_ROW = "missing row filled"
FILLED_CELL = "empty cell filled"

STEADY_GAP_STEPS = 3.5  # a steady clock may miss two rows
STEADY_SHARE = 0.9
COARSE_SHARE = 0.2  # of rows that share a time with another reading

Rows = NDArray[np.intp]
Times = NDArray[np.float64]


def filled_forward(times: Times) -> Times:
    """A row without a time stays with the one before it."""
    known = np.isfinite(times)
    if not known.any():
        return np.zeros_like(times)
    return times[np.maximum.accumulate(np.where(known, np.arange(len(times)), known.argmax()))]


class Recordings(NamedTuple):
    """A table's rows as unbroken series, one after another."""

    # The row at each place; None while they stand in this order. It lacks a row whose time is
    # repeated, and has a row again for each missing one that it fills.
    order: Rows | None
    breaks: Sequence[int]  # the places at which another series begins
    copies: NDArray[np.bool_] | None = None  # which places fill a gap
    repeats: Rows | None = None  # (2, n): the rows left out, and the row that each repeats
    counts: Mapping[str, int] = {}

    def rows(self, places: Rows) -> Rows:
        return places if self.order is None else self.order[places]

    def ordered(self, column: NDArray[Any]) -> NDArray[Any]:
        return column if self.order is None else column[self.order]

    def places(self, rows: int) -> Rows:
        """The place of each of the table's rows. A repeat has that of the row that it repeats."""
        places = np.arange(rows)
        if self.order is not None:
            own = (
                np.arange(len(self.order)) if self.copies is None else np.flatnonzero(~self.copies)
            )
            places[self.order[own]] = own
        if self.repeats is not None:
            places[self.repeats[0]] = places[self.repeats[1]]
        return places


def recordings(table: Table, group: str | None, window: int, gather: bool) -> Recordings:
    """With times, or with `gather`, each group's rows come together, wherever they stand."""
    if not _has_times(table) and table.streams is None and not (gather and table.rows):
        return Recordings(None, sorted({*_changes(_codes(table, group)), *table.gaps}))
    timing, counts = table.timing or Timing(), Counter[str]()
    orders, breaks, copies, repeats, placed = [], [], [], [], 0
    for rows, times in _in_time(table, group, window, counts):
        step = timing.step or _usual(np.diff(times))
        is_new = np.append(True, np.diff(times) != 0)
        is_new |= True if table.times is None else np.isnan(table.times[rows])
        if timing.drops_repeats and not is_new.all():
            repeats.append((rows[~is_new], rows[is_new][is_new.cumsum()[~is_new] - 1]))
            rows, times = rows[is_new], times[is_new]
        counts[REPEATED] += 0 if timing.is_coarse else int((~is_new).sum())
        steps = np.diff(times)
        pace = sliding_window_view(np.append(np.zeros(PACE_STEPS), steps), PACE_STEPS).min(1)[:-1]
        ends = (steps < 0) | timing.is_gap(steps, step, pace)
        counts[GAP] += int(ends.sum())
        sizes = np.ones(len(rows), np.intp)
        if timing.fill and step:
            sizes[:-1] += np.where(ends, 0, timing.missing_rows(steps, step)).astype(np.intp)
        firsts = sizes.cumsum() - sizes
        orders.append(np.repeat(rows, sizes))
        copies.append(is_copy := np.ones(len(orders[-1]), bool))
        is_copy[firsts] = False
        breaks += [placed, *(placed + firsts[1:][ends]).tolist()]
        placed += len(is_copy)
    order, is_copy = np.concatenate(orders), np.concatenate(copies)
    counts[FILLED_ROW] = int(is_copy.sum())
    return Recordings(
        None if np.array_equal(order, np.arange(table.rows)) else order,
        breaks[1:],
        is_copy if counts[FILLED_ROW] else None,
        np.concatenate(repeats, axis=1) if repeats else None,
        dict(+counts),
    )


def measure_clock(table: Table, group: str | None, window: int) -> dict[str, Any]:
    """What a sample shows of Timing, so that no later answer depends on the rows after it."""
    usual, weights, steady, moving, shared = [], [], 0, 0, 0
    for rows, times in _in_time(table, group, window, Counter()):
        if step := _usual(steps := np.diff(times)):
            usual.append(step)
            weights.append(len(steps))
            steady += int(np.count_nonzero(np.abs(steps - step) < step / 2))
            moving += int(np.count_nonzero(steps > 0))
            shared += int(np.count_nonzero((steps == 0) & _differ(table, rows)))
    if not usual:
        return {}
    step = float(np.median(np.repeat(usual, np.ceil(np.divide(weights, window)).astype(int))))
    is_coarse = bool(shared > COARSE_SHARE * sum(weights))
    clock: dict[str, Any] = {"is_coarse": is_coarse, "drops_repeats": not is_coarse}
    long_ones = [each for each, steps in zip(usual, weights, strict=True) if steps >= window]
    # Series of several rates each keep their own.
    if all(step / 2 < each < step * 2 for each in long_ones):
        clock["step"] = float(f"{step:.4g}")
    if steady >= STEADY_SHARE * moving:
        clock["gap_steps"] = STEADY_GAP_STEPS
    return clock


def with_cells_filled(table: Table) -> Table:
    """Gives an empty number the one before it, for up to `fill` rows of one recording."""
    timing = table.timing
    if not timing or not timing.fill or table.filled(timing.inputs).all():
        return table
    series = recordings(table, timing.group, timing.window, gather=False)
    rows = series.ordered(np.arange(table.rows))
    rows = rows if series.copies is None else rows[~series.copies]
    places = np.arange(len(rows))
    recording = np.searchsorted(series.breaks, series.places(table.rows)[rows], side="right")
    numbers, count = dict(table.numbers), 0
    for name in timing.inputs:
        values = numbers[name][rows]
        last = np.maximum.accumulate(np.where(np.isnan(values), 0, places))
        reaches = (places - last <= timing.fill) & (recording[last] == recording)
        if (empty := np.isnan(values) & reaches & ~np.isnan(values[last])).any():
            numbers[name] = numbers[name].copy()
            numbers[name][rows[empty]] = values[last[empty]]
            count += int(empty.sum())
    return replace(table, numbers=numbers, filled_cells=count)


def alternates(codes: NDArray[np.integer], window: int) -> bool:
    """Whether values come back, after runs that are too short for a window."""
    runs = 1 + np.count_nonzero(codes[1:] != codes[:-1])
    return bool(runs > 2 * len(np.unique(codes)) and len(codes) < runs * window)


def _has_times(table: Table) -> bool:
    return table.times is not None and bool(np.isfinite(table.times).any())


def _codes(table: Table, group: str | None) -> NDArray[np.integer]:
    column = table.text.get(group or "")
    return np.zeros(table.rows, np.uint8) if column is None else column.codes


def _in_time(
    table: Table, group: str | None, window: int, counts: Counter[str]
) -> Iterator[tuple[Rows, Times]]:
    """The rows of each group in each file, and their times, in the order of those."""
    codes, streams = _codes(table, group), table.streams
    if streams is not None:
        codes = codes.astype(np.int64) * len(streams.values) + streams.codes
    order = np.argsort(codes, kind="stable")
    pieces = np.searchsorted(table.gaps, order, side="right")
    if streams is not None:  # a saved stream goes on in the next file
        pieces[np.array(list(map(bool, streams.values)))[streams.codes[order]]] = 0
    for start, end in pairwise(
        [0, *sorted({*_changes(codes[order]), *_changes(pieces)}), len(order)]
    ):
        rows = order[start:end]
        times = np.zeros(len(rows)) if table.times is None else filled_forward(table.times[rows])
        if falls := int(np.count_nonzero(np.diff(times) < 0)):
            counts[OUT_OF_ORDER] += falls
            sorting = _sorting(times, falls, window, table, rows)
            rows, times = rows[sorting], times[sorting]
        yield rows, times


def _changes(values: NDArray[np.integer]) -> list[int]:
    return list((np.flatnonzero(values[1:] != values[:-1]) + 1).tolist())


def _usual(steps: Times) -> float:
    return float(np.median(steps[steps > 0])) if (steps > 0).any() else 0.0


def _differ(table: Table, rows: Rows) -> NDArray[np.bool_]:
    """Which of these rows has other numbers than the one before it."""
    differs = np.zeros(len(rows) - 1, bool)
    for column in table.numbers.values():
        differs |= np.abs(np.diff(column[rows])) > 0
    return differs


def _sorting(times: Times, falls: int, window: int, table: Table, rows: Rows) -> Rows:
    """A clock that restarts gives long rising stretches, which sorting would mix."""
    steps, as_written = np.diff(times), np.arange(len(times))
    rises = np.count_nonzero(steps > 0)
    if falls > 4 * rises:  # newest first, also among equal times
        return len(times) - 1 - np.argsort(times[::-1], kind="stable")
    by_time = np.argsort(times, kind="stable")
    if rises < falls * max(window - 1, 4):
        return by_time
    if table.timing is None:  # a job from before Timing ends a window at each late row
        return as_written

    def crowded(order: Rows) -> int:
        is_close = np.abs(np.diff(times[order])) < _usual(steps) / 2
        return int(np.count_nonzero(is_close & _differ(table, rows[order])))

    return by_time if crowded(by_time) - crowded(as_written) <= 2 * falls else as_written
