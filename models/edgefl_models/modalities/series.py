"""Time series, such as sensor readings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgefl_models.data import Columns, Table
from edgefl_models.data.times import recordings
from edgefl_models.examples import FAR_OUT, TOO_FEW_FOR_A_WINDOW, Batch, Examples, Indexes
from edgefl_models.modalities.base import TARGET_ROWS
from edgefl_models.modalities.table import TableModality
from edgefl_models.tuning import Tuning


class SeriesModality(TableModality):
    """A window of data.window consecutive rows of numbers, with its middle row's target."""

    windowed = True

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.spec.data.window
        return self.spec.data.window, len(self.channels)

    @property
    def tuning(self) -> Tuning:
        return Tuning(label_smoothing=0.05, input_noise=0.2, dropout=0.1)

    def columns(self) -> Columns:
        data = self.spec.data
        group = (data.group,) if data.group else ()
        time = data.time or self.spec.input_metadata.get("time")
        inputs = super().columns()
        return inputs._replace(
            text=tuple(dict.fromkeys([*inputs.text, *group])),
            optional=tuple(name for name in group if name not in inputs.text),
            time=time,
            strict_time=bool(data.time),
        )

    def examples(self, table: Table, usable: NDArray[np.bool_]) -> Examples:
        size, (usable, far) = self.shape[0], self._without_far_out(table, usable)
        gather = self.spec.features.get("time-order", {}).get("gather", False)
        series = recordings(table, self.spec.data.group, size, gather)
        windows = cut_windows(size, series.ordered(usable), series.breaks)

        def take(indexes: Indexes, random: np.random.Generator | None) -> Batch:
            slide = 0 if random is None else random.integers(windows.slack[indexes] + 1)
            rows = series.rows((windows.starts[indexes] + slide)[:, None] + np.arange(size))
            return {**self.batch(table, rows), TARGET_ROWS: rows[:, size // 2]}

        skipped = {TOO_FEW_FOR_A_WINDOW: windows.rows_in_short_runs, FAR_OUT: far}
        examples = Examples(len(windows.starts), take, skipped)
        is_asked = not self._has_targets(table)
        return _with_blanks(examples, windows) if is_asked and examples else examples

    def record(self, examples: Examples, index: int, random: np.random.Generator) -> Batch:
        """Without the generator, with which a window would slide into its neighbour."""
        return examples.take(np.array([index]), None)

    def describe(self) -> str:
        return f"{super().describe()} in windows of {self.spec.data.window}"


class Windows(NamedTuple):
    """The windows of a table, as places in the order of its recordings."""

    starts: Indexes
    slack: Indexes  # how far each may slide forward and stay within its run of rows
    rows_in_short_runs: int
    short_runs: Indexes  # where each begins


def cut_windows(size: int, usable: NDArray[np.bool_], gaps: Sequence[int] = ()) -> Windows:
    """Back-to-back windows that cross no unusable row, and none of the places in `gaps`."""
    breaks = usable[1:] != usable[:-1]
    breaks[np.array(gaps, np.intp) - 1] = True
    edges = np.concatenate([[0], np.flatnonzero(breaks) + 1, [len(usable)]])
    begins, ends = edges[:-1], edges[1:]
    lengths = (ends - begins) * usable[begins] if len(usable) else ends
    counts = lengths // size
    place_in_run = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    starts = np.repeat(begins, counts) + place_in_run * size
    slack = np.minimum(np.repeat(ends, counts) - starts - size, size - 1)
    return Windows(
        starts, slack, int(lengths[counts == 0].sum()), begins[(counts == 0) & (lengths > 0)]
    )


def _with_blanks(examples: Examples, windows: Windows) -> Examples:
    """An empty window for each recording that is too short, so that no later answer shifts."""
    places = np.searchsorted(windows.starts, windows.short_runs)
    sources = np.insert(np.arange(len(examples)), places, -1)

    def take(indexes: Indexes, random: np.random.Generator | None) -> Batch:
        batch = examples.take(sources[indexes], random)
        batch["values"][sources[indexes] < 0] = np.nan
        return batch

    return Examples(len(sources), take, examples.skipped)
