"""Pooled experts (PC-MoE): each device keeps its backbone, and hosts a share of the experts.

No weights are common to the fleet. What the gateway versions in their place is a fingerprint of
the backbones that every turn so far has led to.
"""

from edgefl.codecs.none import NoneCodec
from edgefl.job import Job
from edgefl.rounds.strategy import Encoded, Learnable, Strategy
from edgefl_models.weights import Shapes, Weights, zeros

FINGERPRINT = "fingerprint"
SHAPES: Shapes = {FINGERPRINT: (32,)}
_CODEC = NoneCodec(SHAPES)


class _Halves:
    """A device keeps its weights in a checkpoint of its own, and its turn makes its update."""

    def step(self, mean: Weights, memory: Weights, plan: bytes) -> Encoded:
        return Encoded(_CODEC.encode(mean, plan), {})

    def model(self, shared: Weights, memory: Weights) -> Weights:
        return {}

    def update(self, shared: Weights, memory: Weights, trained: Weights, plan: bytes) -> Encoded:
        raise TypeError("with pooled experts, no weights go to the gateway")

    def take_back(self, memory: Weights, payload: bytes) -> Weights:
        return memory


def pooled_experts(job: Job, model: Learnable) -> Strategy:
    halves = _Halves()
    return Strategy(SHAPES, lambda: zeros(SHAPES), _CODEC, _CODEC, halves, halves, personal=True)
