"""Cuts a sensor log into windows, which are only indexes into its columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgefl_models.data import TextColumn
from edgefl_models.examples import Indexes


@dataclass(frozen=True)
class Windows:
    starts: Indexes
    slack: Indexes  # how far each may slide forward and stay within its run of rows
    rows_in_short_runs: int

    def first_rows(self, indexes: Indexes, random: np.random.Generator | None) -> Indexes:
        if random is None:
            return self.starts[indexes]
        return self.starts[indexes] + random.integers(self.slack[indexes] + 1)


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
