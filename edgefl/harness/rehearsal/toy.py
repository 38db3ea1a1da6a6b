"""The real federated method around a made-up model, so that a round takes microseconds."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from edgefl.codecs import PayloadError
from edgefl.codecs.base import Codec
from edgefl.codecs.linear import LinearCodec, OpenedSum, Projected
from edgefl.codecs.ring import Numbers, Ring
from edgefl.rounds.strategy import DeviceHalf, OptimizingGateway, Strategy
from edgefl.wire.keys import Identity
from edgefl_models.weights import Weights

SIZE = 16
GRAIN = np.float32(1 / 64)
FINE_GRAIN = 2.0**-20


class RoundingCodec(Codec):
    """A lossy codec, so that there are residuals. Four of its steps are as large as a snapshot."""

    def encode(self, update: Weights, plan: bytes) -> bytes:
        return np.rint(update["w"] / GRAIN).astype(np.int8).tobytes()

    def decode(self, payload: bytes) -> Weights:
        if len(payload) != SIZE:
            raise PayloadError("it has the wrong length")
        return {"w": np.frombuffer(payload, np.int8) * GRAIN}


class FixedPointCodec(LinearCodec):
    """A linear codec whose plan changes with the round and its members."""

    RING = Ring(((SIZE, 24),))

    def plan_sum(
        self, shared: Weights, round_number: int, notes: Mapping[str, float], devices: int
    ) -> bytes:
        return b"%d %d" % (round_number, devices)

    def ring(self, plan: bytes) -> Ring:
        return self.RING

    def project(self, update: Weights, shared: Weights, plan: bytes, weight: float) -> Projected:
        numbers = np.rint(update["w"] * (weight / FINE_GRAIN)).astype(np.int32)
        residual = update["w"] - numbers * (FINE_GRAIN / weight)
        payload = self.RING.pack(numbers.view(np.uint32))
        return Projected(payload, {"w": residual.astype(np.float32)})

    def open_sum(
        self, total: Numbers, shared: Weights, plan: bytes, weights: Sequence[float]
    ) -> OpenedSum:
        mean = self.RING.signed(total)[0] * (FINE_GRAIN / sum(weights))
        return OpenedSum({"w": mean.astype(np.float32)}, {})


CODEC = RoundingCodec({"w": (SIZE,)})
STRATEGY = Strategy(
    CODEC.shapes,
    lambda: {"w": np.zeros(SIZE, np.float32)},
    CODEC,
    CODEC,
    OptimizingGateway(CODEC, momentum=0.5),
    DeviceHalf(CODEC),
)
LINEAR = FixedPointCodec(STRATEGY.shapes)
LINEAR_STRATEGY = replace(STRATEGY, up=LINEAR, device=DeviceHalf(LINEAR))


@functools.cache
def identity_of(device: str) -> Identity:
    return Identity(*[hashlib.sha256(device.encode()).digest()] * 3)


def train(weights: Weights, device: str, round_number: float) -> Weights:
    digest = hashlib.sha256(f"{device} {round_number}".encode()).digest()
    goal = np.frombuffer(digest, np.int8, SIZE) / np.float32(256)
    return {"w": np.divide(weights["w"] + goal, 2, dtype=np.float32)}
