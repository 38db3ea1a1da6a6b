"""Time series, such as sensor readings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgefl_models.data import Columns, Table, TextColumn
from edgefl_models.examples import TOO_FEW_FOR_A_WINDOW, Batch, Examples, Indexes
from edgefl_models.modalities.base import TARGET_ROWS
from edgefl_models.modalities.table import TableModality
from edgefl_models.tuning import Tuning


class SeriesModality(TableModality):
    """A window of data.window consecutive rows of numbers, with its middle row's target."""

    windowed = True

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.spec.data.window
        return self.spec.data.window, len(self.spec.inputs)

    @property
    def tuning(self) -> Tuning:
        return Tuning(label_smoothing=0.05, input_noise=0.2, dropout=0.1)

    def columns(self) -> Columns:
        group = (self.spec.data.group,) if self.spec.data.group else ()
        return Columns(text=group, numbers=self.spec.inputs, optional=group)

    def examples(self, table: Table, usable: NDArray[np.bool_]) -> Examples:
        size, group = self.shape[0], table.text.get(self.spec.data.group or "")
        windows = cut_windows(size, usable, group, table.gaps)

        def take(indexes: Indexes, random: np.random.Generator | None) -> Batch:
            slide = 0 if random is None else random.integers(windows.slack[indexes] + 1)
            rows = (windows.starts[indexes] + slide)[:, None] + np.arange(size)
            return {**self.batch(table, rows), TARGET_ROWS: rows[:, size // 2]}

        skipped = {TOO_FEW_FOR_A_WINDOW: windows.rows_in_short_runs}
        return Examples(len(windows.starts), take, skipped)

    def record(self, examples: Examples, index: int, random: np.random.Generator) -> Batch:
        """Without the generator, with which a window would slide into its neighbour."""
        return examples.take(np.array([index]), None)

    def describe(self) -> str:
        return f"{super().describe()} in windows of {self.spec.data.window}"


class Windows(NamedTuple):
    """The windows of a table, as indexes into its columns."""

    starts: Indexes
    slack: Indexes  # how far each may slide forward and stay within its run of rows
    rows_in_short_runs: int


def cut_windows(
    size: int, usable: NDArray[np.bool_], group: TextColumn | None, gaps: Sequence[int] = ()
) -> Windows:
    """Back-to-back windows that cross no change of group, unusable row or gap in the file."""
    breaks = usable[1:] != usable[:-1]
    breaks[np.array(gaps, np.intp) - 1] = True
    if group is not None:
        breaks |= group.codes[1:] != group.codes[:-1]
    edges = np.concatenate([[0], np.flatnonzero(breaks) + 1, [len(usable)]])
    begins, ends = edges[:-1], edges[1:]
    lengths = (ends - begins) * usable[begins] if len(usable) else ends
    counts = lengths // size
    place_in_run = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    starts = np.repeat(begins, counts) + place_in_run * size
    slack = np.minimum(np.repeat(ends, counts) - starts - size, size - 1)
    return Windows(starts, slack, int(lengths[counts == 0].sum()))
