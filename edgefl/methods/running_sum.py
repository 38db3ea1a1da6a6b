"""A weighted mean that gives the same bits whatever the order of arrival."""

import numpy as np

from edgefl.codecs import PayloadError
from edgefl_models.weights import Shapes, Weights

# With these, half a million updates fit in 64 bits.
FIXED_POINT = 2**24
LARGEST_VALUE = 1024
FULL_WEIGHT = 1024


def check_values(update: Weights) -> None:
    if not all(np.abs(tensor).max(initial=0) <= LARGEST_VALUE for tensor in update.values()):
        raise PayloadError(f"it changes a weight by more than {LARGEST_VALUE}")


class RunningSum:
    def __init__(self, shapes: Shapes) -> None:
        self._sums = {name: np.zeros(shape, np.int64) for name, shape in shapes.items()}
        self._total_weight = 0

    def add(self, update: Weights, weight: float, discount: float = 1.0) -> None:
        """`weight` is from 0 to 1. `discount` shrinks the update without raising the others."""
        check_values(update)
        whole = max(1, round(FULL_WEIGHT * weight))
        factor = np.float32(FIXED_POINT * discount)
        for name, tensor in update.items():
            self._sums[name] += np.rint(tensor * factor).astype(np.int64) * whole
        self._total_weight += whole

    def merge(self, other: "RunningSum", discount: float = 1.0) -> None:
        """Without a discount, the same bits as adding the other's updates here."""
        for name, total in other._sums.items():
            self._sums[name] += total if discount == 1 else (total * discount).astype(np.int64)
        self._total_weight += other._total_weight

    def mean(self) -> Weights:
        divisor = float(FIXED_POINT * self._total_weight)
        return {name: (total / divisor).astype(np.float32) for name, total in self._sums.items()}
