"""A round in which the gateway reads each update."""

import math
import statistics

from edgefl.methods.running_sum import RunningSum
from edgefl.rounds.open_round import Opening, OpenRound
from edgefl.wire.messages import Update
from edgefl_models.weights import Weights, norm

OUTLIER_FACTOR = 3


class PlainRound(OpenRound):
    def __init__(self, opening: Opening) -> None:
        super().__init__(opening)
        self._sum = RunningSum(self._method.shapes)
        self._norms: dict[str, float] = {}

    def _add(self, device: str, update: Update) -> None:
        staleness = self.call.base.round - update.base.round
        change = self._method.up.decode(update.payload)
        self._sum.add(change, self._weight(update.rows), discount=1 / math.sqrt(1 + staleness))
        self._norms[device] = norm(change)

    def mean(self) -> Weights:
        return self._sum.mean()

    def outliers(self) -> set[str]:
        usual = statistics.median_low(self._norms.values())
        return {device for device, size in self._norms.items() if size > OUTLIER_FACTOR * usual}
