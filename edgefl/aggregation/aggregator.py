"""What a round asks of the rule that combines its updates."""

from typing import NamedTuple, Protocol

from edgefl.codecs.sparse import Sparse
from edgefl_models.weights import Weights


class UpdateWeight(NamedTuple):
    """`weight` follows the device's rows. `discount` shrinks its update, and raises no other."""

    weight: float
    discount: float


class Combined(NamedTuple):
    """`far` names the devices whose updates lie unusually far from `change`."""

    change: Weights
    far: frozenset[str] = frozenset()


class Aggregator(Protocol):
    """Gives the same bits whatever the order of arrival."""

    def add(self, device: str, update: Sparse, say: UpdateWeight) -> None: ...

    def combine(self) -> Combined: ...
