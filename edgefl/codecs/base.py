"""What a codec promises."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgefl.job import Job
from edgefl_models.plugins import PluginSettings
from edgefl_models.weights import Shapes, Weights

USUAL_MOMENTUM = 0.6
FULL_LEVELS = 127  # the most that a linear codec's numbers may have, either side of zero


class Trainables(NamedTuple):
    """The tensors that a codec is to carry, and what kind of model they belong to.

    `reach` is about how far a round moves a value, by the learning rate and the steps.
    """

    shapes: Shapes
    adapters: bool = False
    language: bool = False
    reach: float = 0.005


class Exchange(NamedTuple):
    """A job's codecs for updates and for steps, and the Nesterov momentum that suits them.

    The plan that `up` makes goes to both encoders.
    """

    up: "Codec"
    down: "Codec"
    momentum: float = USUAL_MOMENTUM


class Codec(ABC):
    """A way to turn an update into bytes and back. Register a subclass under `edgefl.codecs`.

    It holds no state: the caller keeps what a lossy codec leaves out, for error feedback.
    """

    Settings: ClassVar[type[PluginSettings] | None] = None
    linear: ClassVar[bool] = False
    """Whether, under secure aggregation, its exchange sends updates by a `LinearCodec`."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes

    @classmethod
    def exchange(cls, job: Job, model: Trainables) -> Exchange:
        """The codecs for a job. By default this one, both ways."""
        return Exchange(cls(model.shapes), cls(model.shapes))

    def plan(self, weights: Weights, round_number: int) -> bytes:
        """What all encoders of a round must agree on. The gateway makes it."""
        return b""

    @abstractmethod
    def encode(self, update: Weights, plan: bytes) -> bytes:
        """The same bytes for the same input. Raises PayloadError if a value is not finite."""

    @abstractmethod
    def decode(self, payload: bytes) -> Weights:
        """The job's shapes and finite values, the same bits on every CPU, or PayloadError."""


class LinearCodec(Codec):
    """A codec whose payloads can be added up, plainly or under masks.

    Under one plan, every device projects its update to whole numbers from -`levels` to `levels`.
    The plan has a spacing for each tensor, which should reach `headroom` times a round's mean.
    """

    linear = True
    levels: int
    headroom: float

    @abstractmethod
    def with_spacings(self, plan: bytes, spacings: list[float]) -> bytes:
        """That plan, with these spacings in the order of the tensors' names."""

    @abstractmethod
    def lengths(self, plan: bytes) -> list[int]:
        """How many numbers each tensor has."""

    @abstractmethod
    def numbers(self, payload: bytes) -> tuple[bytes, NDArray[np.int8]]:
        """A payload's plan and its numbers."""

    @abstractmethod
    def values(self, numbers: NDArray[np.float32], plan: bytes) -> list[NDArray[np.float32]]:
        """What numbers, or a mean of them, stand for, tensor by tensor."""

    @abstractmethod
    def update(self, values: list[NDArray[np.float32]], plan: bytes) -> Weights:
        """Reconstructs an update from those values."""

    def decode(self, payload: bytes) -> Weights:
        plan, numbers = self.numbers(payload)
        return self.update(self.values(numbers.astype(np.float32), plan), plan)
