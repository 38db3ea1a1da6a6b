"""The weighted mean under a norm bound. Its memory does not grow with the fleet."""

from edgefl.aggregation.aggregator import Combined, UpdateWeight
from edgefl.aggregation.norm_bound import NormBound
from edgefl.aggregation.running_sum import RunningSum, mean_of
from edgefl.codecs.sparse import Sparse
from edgefl_models.weights import Shapes


class BoundedMean:
    def __init__(self, shapes: Shapes, bound: NormBound) -> None:
        self._shapes, self._bound = shapes, bound
        self._sums: dict[int, RunningSum] = {}

    def add(self, device: str, update: Sparse, say: UpdateWeight) -> None:
        band = self._bound.band(device)
        if band not in self._sums:
            self._sums[band] = RunningSum(self._shapes)
        discount = say.discount * self._bound.factor_on_arrival(device)
        self._sums[band].add(update, say.weight, discount)

    def combine(self) -> Combined:
        factors = self._bound.band_factors()
        return Combined(mean_of([(total, factors[band]) for band, total in self._sums.items()]))
