"""A round under device-level differential privacy: bounded updates, summed, with noise.

The noise is drawn at the close, and committed with its charge before anything is sent. So a
crash neither publishes a round for free nor pays for one that nobody saw.
"""

import secrets

import numpy as np

from edgefl.aggregation.running_sum import check_values
from edgefl.codecs.sparse import decode_sparse, values_of
from edgefl.privacy.fleet_budget import DIVISOR, charged, next_noise
from edgefl.rounds.open_round import Opening, OpenRound
from edgefl.wire.messages import Update
from edgefl_models.training.system_random import noised
from edgefl_models.weights import Weights, norm, zeros

ROUNDING_ROOM = 1.000001


class NoisedRound(OpenRound):
    """A round of DP-FedAvg."""

    def __init__(self, opening: Opening) -> None:
        super().__init__(opening)
        job, shapes, notes = opening.job, opening.strategy.shapes, opening.notes
        self._bound = job.privacy.update_bound(job.train, shapes)
        self._noise = next_noise(job, notes, self.number - 1)
        self._sums = {name: np.zeros(shape) for name, shape in shapes.items()}
        # Fixed before any update comes. It only grows with the fleet: dropouts count as zeros.
        fleet = max(len(opening.roster.available()), job.round.min_devices or 1)
        divisor = max(min(fleet, job.round.sample or fleet), notes.get(DIVISOR, 0))
        self._notes = notes | {DIVISOR: divisor}

    @property
    def loss(self) -> None:
        return None

    def _lot(self, device: str) -> int:
        return secrets.randbits(56)

    def _add(self, device: str, update: Update) -> None:
        """A late update is one like any other: a round holds at most one from each device."""
        change = decode_sparse(self._strategy.up, update.payload)
        check_values(values_of(change))
        factor = self._bound / max(self._bound, norm(values_of(change)) * ROUNDING_ROOM)
        for name, (positions, values) in change.items():
            self._sums[name].ravel()[positions] += values.astype(np.float64) * factor

    def mean(self) -> Weights:
        if self._noise is None:
            return zeros(self._strategy.shapes)
        divisor = self._notes[DIVISOR]
        std = self._noise * self._bound / divisor
        return {name: noised(total / divisor, std) for name, total in self._sums.items()}

    def notes(self) -> dict[str, float]:
        return self._notes if self._noise is None else charged(self._job, self._notes, self._noise)
