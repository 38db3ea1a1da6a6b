"""One live series' latest rows, kept by the rules that `data.times` applies to a file."""

import math
from bisect import bisect_left
from collections import OrderedDict, deque
from statistics import median

import numpy as np
from numpy.typing import NDArray

from edgefl_models.data.lines import BadRow
from edgefl_models.data.table import PACE_STEPS, Timing
from edgefl_models.data.times import OUT_OF_ORDER, REPEATED

MAX_SERIES = 2000
MAX_WINDOW_BYTES = 32 * 10**6  # of all series together
REMEMBERED_STEPS = 15
# Rows without times have only their arrival to go by, which a link can delay.
MIN_SILENCE_S = 60.0

Cells = dict[str, str]
Floats = NDArray[np.float32]
Moment = tuple[float, float]  # both readings of a time; see timestamps.readings


class Series:
    """The rows of an unbroken run that a window still needs."""

    def __init__(self) -> None:
        self.rows = 0  # taken since the series was first heard
        self.count = 0  # in the present run, filled ones included
        self.window: Floats = np.empty((0, 0), np.float32)
        self.alarmed = False
        self.run = ""  # its name among saved rows
        self._times: list[float] = []  # of the window's rows, from the run's start
        self._latest: Moment | None = None
        self._arrived: float | None = None
        self._steps: deque[float] = deque(maxlen=REMEMBERED_STEPS)
        self._pace = deque([0.0], maxlen=PACE_STEPS)
        self._empty_for: NDArray[np.intp] | int = 0  # by channel

    def restart(self) -> None:
        self.count, self._times, self._empty_for = 0, [], 0

    def resize(self, context: int) -> None:
        """For a model with another window, whose run then begins with the rows that are left."""
        self._times = self._times[-context:]
        self.window, self.count = self.window[-context:], len(self._times)

    def elapsed(self, moment: Moment | None, arrived: float | None, timing: Timing) -> float | None:
        """Since the latest row: infinite after a silence, and None if nothing tells."""
        if moment is not None and self._latest is not None:
            steps = (new - old for new, old in zip(moment, self._latest, strict=True))
            known = [step for step in steps if not math.isnan(step)]
            return min(known, key=lambda step: abs(step - timing.step), default=None)
        before, self._arrived = self._arrived, arrived  # the same for the rows of one message
        if moment is None and self._latest is None and before and arrived and arrived > before:
            usual = median(self._steps) if self._steps else math.inf
            self._steps.append(arrived - before)
            if arrived - before > max(MIN_SILENCE_S, Timing().gap_steps * usual):
                return math.inf
        return None

    def add(
        self,
        values: Floats,
        moment: Moment | None,
        arrived: float | None,
        timing: Timing | None,
        context: int,
    ) -> None:
        """Raises BadRow for a row that is not the series' latest, and so gets no answer."""
        rules = timing or Timing()
        elapsed = self.elapsed(moment, arrived, rules)
        if elapsed is not None and self.count:
            step = rules.step or (median(self._steps) if self._steps else math.inf)
            if elapsed == 0 and rules.drops_repeats:
                raise BadRow(REPEATED, "its time is that of the row before.")
            if elapsed < 0 and timing and -elapsed <= context * step < math.inf:
                self._insert_late(values, self._times[-1] + elapsed, rules, context)
            if elapsed < 0 or elapsed == math.inf or rules.is_gap(elapsed, step, min(self._pace)):
                self.restart()
            elif rules.fill:
                for _ in range(int(rules.missing_rows(elapsed, step))):
                    self._append(self.window[-1], 0.0, context)
            if 0 < elapsed < math.inf:
                self._steps.append(elapsed)
        self._pace.append(elapsed or 0.0)
        self._latest = moment or self._latest
        self._append(self._filled(values, rules) if rules.fill else values, elapsed or 0.0, context)

    def _append(self, values: Floats, elapsed: float, context: int) -> None:
        """The window is a new array each time, so one that awaits its answer stays as it is."""
        kept = min(len(self._times), context - 1)
        earlier = self.window[len(self.window) - kept :].reshape(kept, len(values))
        self.window = np.concatenate([earlier, values[None]])
        self._times.append(self._times[-1] + elapsed if self._times else 0.0)
        del self._times[:-context]
        self.count += 1

    def _filled(self, values: Floats, rules: Timing) -> Floats:
        self._empty_for = (self._empty_for + 1) * np.isnan(values)
        reaches = np.isnan(values) & (self._empty_for <= (rules.fill or 0))
        reaches[len(rules.inputs) :] = False  # categories
        return np.where(reaches, self.window[-1], values) if self.count else values

    def _insert_late(self, values: Floats, time: float, rules: Timing, context: int) -> None:
        """Later windows then hold it where a sorted file would."""
        place = bisect_left(self._times, time - 1e-6)
        if self._times[place] - time < 1e-6:
            raise BadRow(REPEATED, "its time is that of an earlier row.")
        if place and not rules.fill:  # else a copy stands in its place
            self.window = np.insert(self.window, place, values, axis=0)[-context:]
            self._times.insert(place, time)
            del self._times[:-context]
            self.count += 1
        raise BadRow(OUT_OF_ORDER, "a row with a later time came before it.")


class SeriesStore:
    """A bounded set of series. Names that are heard once cannot push out those that go on."""

    def __init__(self) -> None:
        self.limit = MAX_SERIES
        self.forgotten = 0
        self._new: OrderedDict[object, Series] = OrderedDict()
        self._known: OrderedDict[object, Series] = OrderedDict()

    def __len__(self) -> int:
        return len(self._new) + len(self._known)

    def all(self) -> list[Series]:
        return [*self._new.values(), *self._known.values()]

    def get(self, name: object) -> Series:
        if series := self._known.pop(name, None) or self._new.pop(name, None):
            self._known[name] = series
            return series
        while len(self) >= self.limit:
            is_crowded = len(self._new) > self.limit // 10 or not self._known
            (self._new if is_crowded else self._known).popitem(last=False)
            self.forgotten += 1
        return self._new.setdefault(name, Series())
