"""The gateway's half. Its memory is its velocity and its residual."""

from dataclasses import dataclass

from edgefl.codecs import Codec
from edgefl.methods.federated.residual import encode_with_residual
from edgefl.methods.method import Encoded
from edgefl_models.weights import Weights, add, scale

_VELOCITY, _RESIDUAL = "velocity/", "residual/"


def _part(memory: Weights, prefix: str) -> Weights:
    return {key[len(prefix) :]: value for key, value in memory.items() if key.startswith(prefix)}


def _prefixed(weights: Weights, prefix: str) -> Weights:
    return {prefix + name: tensor for name, tensor in weights.items()}


@dataclass(frozen=True)
class FederatedGateway:
    codec: Codec
    momentum: float

    def step(self, mean: Weights, memory: Weights, plan: bytes) -> Encoded:
        velocity = _part(memory, _VELOCITY)
        velocity = add(scale(velocity, self.momentum), mean) if velocity else mean
        nesterov = add(mean, scale(velocity, self.momentum))
        step, residual = encode_with_residual(self.codec, nesterov, _part(memory, _RESIDUAL), plan)
        return Encoded(step, _prefixed(velocity, _VELOCITY) | _prefixed(residual, _RESIDUAL))
