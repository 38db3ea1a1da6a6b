"""What the round's rules ask of a method. Nothing here holds state or does I/O.

`shared` is the weights that every party holds bit for bit. `memory` is what one party carries
from round to round, such as a residual; it starts empty.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from edgefl.codecs import Codec
from edgefl.codecs.sparse import decode_sparse, moved_by
from edgefl.job import Job
from edgefl_models.examples import Examples
from edgefl_models.weights import Shapes, Weights, shapes_of

if TYPE_CHECKING:
    from edgefl_models.training.trainer import Trainer

Held = TypeVar("Held")


class Learnable(Protocol):
    """The part of a package that a method needs."""

    @property
    def shapes(self) -> Shapes: ...
    @property
    def adapters(self) -> bool: ...
    @property
    def language(self) -> bool: ...
    def initial_weights(self, seed: int) -> Weights: ...


class Encoded(NamedTuple):
    payload: bytes
    memory: Weights


class GatewayHalf(Protocol):
    def step(self, mean: Weights, memory: Weights, plan: bytes) -> Encoded:
        """Turns the mean of a round's updates into the step that everyone applies.

        It may empty `mean` and `memory`, so that each tensor is freed as soon as it is used.
        """


class DeviceHalf(Protocol):
    def model(self, shared: Weights, memory: Weights) -> Weights:
        """The weights that this device trains from."""

    def update(self, shared: Weights, memory: Weights, trained: Weights, plan: bytes) -> Encoded:
        """What to send, and what to remember once it is on its way."""

    def take_back(self, memory: Weights, payload: bytes) -> Weights:
        """The memory after an update came too late to count."""


class Strategy(NamedTuple):
    """With `personal`, each device has a model of its own, and the gateway has none."""

    shapes: Shapes
    first_weights: Callable[[], Weights]
    up: Codec
    down: Codec
    gateway: GatewayHalf
    device: DeviceHalf
    personal: bool = False

    def apply(self, shared: Weights, step: bytes) -> Weights:
        return moved_by(shared, decode_sparse(self.down, step))

    def common(self, held: dict[str, Held]) -> dict[str, Held]:
        """Of the gateway's weights or their shapes, those that devices hold too."""
        return held

    def fits(self, shared: Weights) -> bool:
        return shapes_of(shared) == self.shapes

    def served(self, shared: Weights, memory: Weights) -> Weights:
        """What goes into a bundle. The gateway asks with an empty memory."""
        return self.device.model(shared, memory if self.personal else {})

    def settled(self, job: Job) -> Job:
        """The job with the method's defaults written in, as a later version's may differ."""
        return job

    def summary(self, trainer: "Trainer", examples: Examples, seed: int) -> Weights:
        """What a device tells of its examples, beside its trained weights."""
        return {}
