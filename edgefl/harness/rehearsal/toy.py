"""The real federated method around a made-up model, so that a round takes microseconds."""

import functools
import hashlib

import numpy as np

from edgefl.codecs import PayloadError
from edgefl.codecs.grid import GridCodec
from edgefl.methods.federated.device import FederatedDevice
from edgefl.methods.federated.gateway import FederatedGateway
from edgefl.rounds.strategy import Strategy
from edgefl.wire.keys import Identity
from edgefl_models.weights import Weights

SIZE = 16
GRAIN = np.float32(1 / 64)


class RoundingCodec:
    """Lossy, so that there are residuals. Four of its steps weigh as much as a snapshot."""

    def plan(self, weights: Weights, round_number: int) -> bytes:
        return b""

    def encode(self, update: Weights, plan: bytes) -> bytes:
        return np.rint(update["w"] / GRAIN).astype(np.int8).tobytes()

    def decode(self, payload: bytes) -> Weights:
        if len(payload) != SIZE:
            raise PayloadError("it has the wrong length")
        return {"w": np.frombuffer(payload, np.int8) * GRAIN}


CODEC = RoundingCodec()
METHOD = Strategy(
    {"w": (SIZE,)},
    lambda: {"w": np.zeros(SIZE, np.float32)},
    CODEC,
    CODEC,
    FederatedGateway(CODEC, momentum=0.5),
    FederatedDevice(CODEC),
)
GRID = GridCodec(METHOD.shapes)
SUMMABLE_METHOD = METHOD._replace(up=GRID, device=FederatedDevice(GRID))


@functools.cache
def identity_of(device: str) -> Identity:
    return Identity(*[hashlib.sha256(device.encode()).digest()] * 3)


def train(weights: Weights, device: str, round_number: float) -> Weights:
    digest = hashlib.sha256(f"{device} {round_number}".encode()).digest()
    goal = np.frombuffer(digest, np.int8, SIZE) / np.float32(256)
    return {"w": np.divide(weights["w"] + goal, 2, dtype=np.float32)}
