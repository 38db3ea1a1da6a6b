"""A round in which the gateway reads each update."""

import math

from edgefl.aggregation.aggregator import Aggregator, UpdateWeight
from edgefl.aggregation.norm_bound import NormBound
from edgefl.aggregation.running_sum import check_values
from edgefl.codecs.sparse import Sparse, decode_sparse, values_of
from edgefl.job.plugins import AGGREGATORS
from edgefl.rounds.open_round import Opening, OpenRound
from edgefl.wire.messages import Update
from edgefl_models.weights import Weights, norm

USUAL_NORM = "usual_norm"


class PlainRound(OpenRound):
    """A round whose updates go to the job's aggregator as they are."""

    def __init__(self, opening: Opening) -> None:
        super().__init__(opening)
        settings = opening.job.aggregate
        self._bound = NormBound(settings.norm_bound, opening.notes.get(USUAL_NORM))
        kind: type[Aggregator] = AGGREGATORS[settings.rule]
        self._aggregator = kind(opening.job, self._strategy.shapes, self._bound)
        self._far: frozenset[str] = frozenset()

    def _add(self, device: str, update: Update) -> None:
        staleness = self.call.base.round - update.base.round
        change = self._change_in(device, update)
        check_values(values_of(change))
        self._bound.record(device, norm(values_of(change)))
        self._aggregator.add(
            device, change, UpdateWeight(self._weight(update.rows), 1 / math.sqrt(1 + staleness))
        )

    def _change_in(self, device: str, update: Update) -> Sparse:
        return decode_sparse(self._strategy.up, update.payload)

    def mean(self) -> Weights:
        change, self._far = self._aggregator.combine()
        return change

    def outliers(self) -> set[str]:
        return self._bound.outliers() | self._far

    def notes(self) -> dict[str, float]:
        return {USUAL_NORM: self._bound.usual_for_next_round()}
