"""Leaves every nth value out of a round, another each time. The residual brings it to the next."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgefl.codecs.payload import PayloadError, finite, flat_tensors, unflatten
from edgefl_models.weights import Shapes, Weights


@dataclass(frozen=True)
class RotatingSubset:
    """A projection that leaves out every nth value. A plan is one byte: the first such position."""

    shapes: Shapes
    every: int

    def plan(self, weights: Weights, round_number: int) -> bytes:
        return bytes([round_number % self.every])

    def means(self, update: Weights, plan: bytes) -> list[NDArray[np.float32]]:
        left_out, tensors = self._left_out(plan), flat_tensors(update, self.shapes)
        return [np.delete(finite(tensor), left_out) for tensor in tensors]

    def lengths(self, plan: bytes) -> list[int]:
        return [size - len(range(size)[self._left_out(plan)]) for size in self._sizes()]

    def spread(self, means: list[NDArray[np.float32]], plan: bytes) -> Weights:
        tensors = [np.zeros(size, np.float32) for size in self._sizes()]
        for tensor, values in zip(tensors, means, strict=True):
            sent = np.ones(len(tensor), bool)
            sent[self._left_out(plan)] = False
            tensor[sent] = values
        return unflatten(np.concatenate(tensors), self.shapes)

    def _sizes(self) -> list[int]:
        return [math.prod(self.shapes[name]) for name in sorted(self.shapes)]

    def _left_out(self, plan: bytes) -> slice:
        if len(plan) != 1 or plan[0] >= self.every:
            raise PayloadError("the plan names no turn")
        return slice(plan[0], None, self.every)
