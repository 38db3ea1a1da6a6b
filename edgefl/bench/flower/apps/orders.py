"""What the benchmark tells Flower's processes, and where their server leaves each round."""

from pathlib import Path
from typing import Literal

import msgspec
import safetensors.numpy

from edgefl.job import Job
from edgefl_models.files import write_file
from edgefl_models.weights import Weights

VELOCITY = "velocity/"


class Variant(msgspec.Struct, frozen=True):
    """`direct` is `start_server` and `start_client` on gRPC; `superlink` is `flwr run` on HTTP.

    The first has a strategy written for it here. The second has Flower's FedAvgM, in float32.
    Without `calls_at_once`, the first calls four clients more than it has cores.
    """

    runtime: Literal["direct", "superlink"] = "direct"
    dtype: Literal["float32", "float16"] = "float32"
    momentum: float = 0.9  # the best of 0.6, 0.8 and 0.9 on the intents' validation data
    calls_at_once: int | None = None


class Client(msgspec.Struct, frozen=True):
    name: str
    data: str
    rows: int
    port: int


class Orders(msgspec.Struct, frozen=True):
    folder: str
    job: Job
    package: str
    variant: Variant
    trains: bool
    port: int
    clients: list[Client]

    def checkpoint(self, round_number: int) -> Path:
        return Path(self.folder, f"round-{round_number}.safetensors")

    def save(self, round_number: int, weights: Weights, velocity: Weights) -> None:
        """Synced, as the gateway's state is."""
        state = weights | {VELOCITY + name: tensor for name, tensor in velocity.items()}
        write_file(self.checkpoint(round_number), safetensors.numpy.save(state))


def read_orders(path: str) -> Orders:
    return msgspec.json.decode(Path(path).read_bytes(), type=Orders)
