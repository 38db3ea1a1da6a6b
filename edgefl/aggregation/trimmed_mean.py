"""The trimmed mean and the median, weight by weight.

A sparse update leaves most weights out, so the plain median of nearly every weight is zero. Here
only those who sent a value vote on it, and the result counts by their share of the round. Where
all sent one, these are the textbook rules.
"""

import numpy as np
from numpy.typing import NDArray

from edgefl.aggregation.kept_updates import Floats, KeptUpdates


class TrimmedMean(KeptUpdates):
    """The coordinate-wise trimmed mean (Yin et al., 2018)."""

    def _change(self) -> Floats:
        count, factors = len(self._kept), self._factors()
        # A value with few voters cannot be outvoted. So none may be larger than a good device's.
        largest = [np.abs(kept.values).max(initial=0) for kept in self._kept.values()]
        ceiling = np.sort(largest * factors)[count - 1 - self._max_bad()]
        ranks = np.arange(count)[:, None]
        change = np.empty(self._size, np.float32)
        for span, block in self._blocks():
            voters = np.count_nonzero(block, axis=0)
            votes = np.where(block != 0, (block * factors[:, None]).clip(-ceiling, ceiling), np.inf)
            votes.sort(axis=0)
            cut = self._cut(voters)
            middle = np.where((ranks >= cut) & (ranks < voters - cut), votes, 0)
            mean = middle.sum(0, dtype=np.float64) / np.maximum(1, voters - 2 * cut)
            change[span] = mean * voters / count
        return change

    def _cut(self, voters: NDArray[np.intp]) -> NDArray[np.intp]:
        """How many votes go from each end."""
        return np.clip((voters - 1) // 2, 0, self._max_bad())


class Median(TrimmedMean):
    """The coordinate-wise median."""

    def _max_bad(self) -> int:
        return (len(self._kept) - 1) // 2
