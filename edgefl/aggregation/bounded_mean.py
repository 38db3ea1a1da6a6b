"""The weighted mean under a norm bound. Its memory does not grow with the fleet."""

from edgefl.aggregation.aggregator import Aggregator, Combined, UpdateWeight
from edgefl.aggregation.norm_bound import NormBound
from edgefl.aggregation.running_sum import RunningSum, mean_of
from edgefl.codecs.sparse import Sparse
from edgefl.job import Job
from edgefl_models.weights import Shapes


class BoundedMean(Aggregator):
    """FedAvg's weighted mean, after the norm bound."""

    def __init__(self, job: Job, shapes: Shapes, bound: NormBound) -> None:
        super().__init__(job, shapes, bound)
        self._sums: dict[int, RunningSum] = {}

    def add(self, device: str, update: Sparse, weight: UpdateWeight) -> None:
        band = self.bound.band(device)
        if band not in self._sums:
            self._sums[band] = RunningSum(self.shapes)
        discount = weight.discount * self.bound.factor_on_arrival(device)
        self._sums[band].add(update, weight.weight, discount)

    def combine(self) -> Combined:
        factors = self.bound.band_factors()
        return Combined(mean_of([(total, factors[band]) for band, total in self._sums.items()]))
