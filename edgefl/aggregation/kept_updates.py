"""Every update of a round, for the rules that compare them. A sparse one stays small."""

import math
import statistics
from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgefl.aggregation.aggregator import Aggregator, Combined, UpdateWeight
from edgefl.aggregation.norm_bound import UNUSUAL, NormBound
from edgefl.codecs.payload import flat_tensors, unflatten, value_count
from edgefl.codecs.sparse import Sparse, dense
from edgefl.job import Job
from edgefl_models.weights import Shapes

VALUES_AT_ONCE = 1 << 20

Floats = NDArray[np.float32]


class _Kept(NamedTuple):
    positions: NDArray[np.int32] | None  # None: every value is there
    values: Floats
    weight: UpdateWeight

    def between(self, start: int, end: int) -> Floats:
        if self.positions is None:
            return self.values[start:end]
        first, last = np.searchsorted(self.positions, np.array([start, end], np.int32))
        values = np.zeros(end - start, np.float32)
        values[self.positions[first:last] - start] = self.values[first:last]
        return values


class KeptUpdates(Aggregator):
    """The base of Byzantine-robust aggregators. Its arrays have a row for each device, by name."""

    def __init__(self, job: Job, shapes: Shapes, bound: NormBound) -> None:
        super().__init__(job, shapes, bound)
        self._size = value_count(shapes)
        self._kept: dict[str, _Kept] = {}

    def add(self, device: str, update: Sparse, weight: UpdateWeight) -> None:
        values = np.concatenate(flat_tensors(dense(update, self.shapes), self.shapes))
        sent = np.flatnonzero(values).astype(np.int32)
        is_sparse = 2 * len(sent) < len(values)
        self._kept[device] = (
            _Kept(sent, values[sent], weight) if is_sparse else _Kept(None, values, weight)
        )

    def combine(self) -> Combined:
        self._kept = dict(sorted(self._kept.items()))
        change = self._change()
        squares = np.zeros(len(self._kept))
        for span, block in self._blocks():
            squares += np.square(block - change[span]).sum(1, dtype=np.float64)
        limit = UNUSUAL**2 * statistics.median_high(squares)
        far = (device for device, square in zip(self._kept, squares, strict=True) if square > limit)
        return Combined(unflatten(change, self.shapes), frozenset(far))

    @abstractmethod
    def _change(self) -> Floats: ...

    def _max_bad(self) -> int:
        """The job's share of the updates, rounded up, and always fewer than half."""
        count = len(self._kept)
        return min(math.ceil(round(self.job.aggregate.bad_share * count, 6)), (count - 1) // 2)

    def _factors(self) -> Floats:
        """What staleness and the norm bound leave of each update."""
        bound, by_band = self.bound, self.bound.band_factors()
        factors = [
            kept.weight.discount * bound.factor_on_arrival(device) * by_band[bound.band(device)]
            for device, kept in self._kept.items()
        ]
        return np.array(factors, np.float32)

    def _blocks(self) -> Iterator[tuple[slice, Floats]]:
        """The updates as they were sent, a stretch of the model at a time."""
        width = max(1, VALUES_AT_ONCE // len(self._kept))
        for start in range(0, self._size, width):
            end = min(start + width, self._size)
            rows = [kept.between(start, end) for kept in self._kept.values()]
            yield slice(start, end), np.stack(rows)
