"""Where the windows of a series lie."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgefl_models.examples import Indexes


class Cut(NamedTuple):
    """Windows of `size` rows, one every `stride` rows of an unbroken run."""

    size: int
    stride: int
    partial: bool = False  # the first window ends at the run's first row, and is padded before it

    @property
    def fewest_rows(self) -> int:
        return 1 if self.partial else self.size

    def ends_at(self, count: int) -> bool:
        """Whether a window ends at a run's `count`-th row."""
        return count >= self.fewest_rows and (count - self.fewest_rows) % self.stride == 0


class Windows(NamedTuple):
    """The windows of a table, as places in the order of its recordings."""

    starts: Indexes
    slack: Indexes  # how far each may slide forward and stay within its run of rows
    firsts: Indexes  # a window's places before this one are padding
    rows_in_short_runs: int


def cut_windows(
    cut: Cut, usable: NDArray[np.bool_], gaps: Sequence[int] = (), *, blanks: bool = False
) -> Windows:
    """Windows that cross no unusable row, and none of the places in `gaps`.

    With `blanks`, a run that is too short has a window of padding alone, which ends where it does.
    """
    breaks = usable[1:] != usable[:-1]
    breaks[np.array(gaps, np.intp) - 1] = True
    edges = np.concatenate([[0], np.flatnonzero(breaks) + 1, [len(usable)]])
    begins, ends = edges[:-1], edges[1:]
    lengths = (ends - begins) * usable[begins] if len(usable) else ends
    counts = np.maximum(0, (lengths - cut.fewest_rows) // cut.stride + 1)
    is_short = (counts == 0) & (lengths > 0)
    first_stops = begins + cut.fewest_rows
    if blanks and counts.any():
        counts, first_stops = counts + is_short, np.minimum(first_stops, ends)
        begins = np.where(is_short, ends, begins)
    place_in_run = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    stops = np.repeat(first_stops, counts) + place_in_run * cut.stride
    slack = np.minimum(np.repeat(ends, counts) - stops, cut.stride - 1)
    return Windows(stops - cut.size, slack, np.repeat(begins, counts), int(lengths[is_short].sum()))
