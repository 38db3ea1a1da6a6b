"""The real federated method around a made-up model, so that a round takes microseconds."""

import functools
import hashlib
from dataclasses import replace

import numpy as np

from edgefl.codecs import PayloadError
from edgefl.codecs.base import Codec
from edgefl.codecs.grid import GridCodec
from edgefl.rounds.strategy import DeviceHalf, OptimizingGateway, Strategy
from edgefl.wire.keys import Identity
from edgefl_models.weights import Weights

SIZE = 16
GRAIN = np.float32(1 / 64)


class RoundingCodec(Codec):
    """A lossy codec, so that there are residuals. Four of its steps are as large as a snapshot."""

    def encode(self, update: Weights, plan: bytes) -> bytes:
        return np.rint(update["w"] / GRAIN).astype(np.int8).tobytes()

    def decode(self, payload: bytes) -> Weights:
        if len(payload) != SIZE:
            raise PayloadError("it has the wrong length")
        return {"w": np.frombuffer(payload, np.int8) * GRAIN}


CODEC = RoundingCodec({"w": (SIZE,)})
STRATEGY = Strategy(
    CODEC.shapes,
    lambda: {"w": np.zeros(SIZE, np.float32)},
    CODEC,
    CODEC,
    OptimizingGateway(CODEC, momentum=0.5),
    DeviceHalf(CODEC),
)
GRID = GridCodec(STRATEGY.shapes)
LINEAR_STRATEGY = replace(STRATEGY, up=GRID, device=DeviceHalf(GRID))


@functools.cache
def identity_of(device: str) -> Identity:
    return Identity(*[hashlib.sha256(device.encode()).digest()] * 3)


def train(weights: Weights, device: str, round_number: float) -> Weights:
    digest = hashlib.sha256(f"{device} {round_number}".encode()).digest()
    goal = np.frombuffer(digest, np.int8, SIZE) / np.float32(256)
    return {"w": np.divide(weights["w"] + goal, 2, dtype=np.float32)}
