"""The gateway's half. Its memory is its velocity and its residual."""

from dataclasses import dataclass

import numpy as np

from edgefl.codecs import Codec
from edgefl.codecs.error_feedback import encode_with_residual
from edgefl.rounds.strategy import Encoded
from edgefl_models.weights import Weights

_VELOCITY, _RESIDUAL = "velocity/", "residual/"


def _prefixed(weights: Weights, prefix: str) -> Weights:
    return {prefix + name: tensor for name, tensor in weights.items()}


@dataclass(frozen=True)
class FederatedGateway:
    codec: Codec
    momentum: float

    def step(self, mean: Weights, memory: Weights, plan: bytes) -> Encoded:
        momentum, velocity, owed = np.float32(self.momentum), {}, {}
        for name in list(mean):
            change, before = mean.pop(name), memory.pop(_VELOCITY + name, None)
            velocity[name] = change if before is None else before * momentum + change
            owed[name] = velocity[name] * momentum + change
            if _RESIDUAL + name in memory:
                owed[name] += memory.pop(_RESIDUAL + name)
        step, residual = encode_with_residual(self.codec, owed, {}, plan)
        return Encoded(step, _prefixed(velocity, _VELOCITY) | _prefixed(residual, _RESIDUAL))
