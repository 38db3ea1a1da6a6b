"""What a codec promises."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from edgefl.job import Job
from edgefl_models.plugins import PluginSettings
from edgefl_models.weights import Shapes, Weights

USUAL_MOMENTUM = 0.6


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
    """Whether its exchange sends updates by a `LinearCodec`, as secure aggregation needs."""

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
