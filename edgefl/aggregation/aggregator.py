"""What a round asks of the aggregator that combines its updates."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from edgefl.aggregation.norm_bound import NormBound
from edgefl.codecs.sparse import Sparse
from edgefl.job import Job
from edgefl_models.plugins import PluginSettings
from edgefl_models.weights import Shapes, Weights


class UpdateWeight(NamedTuple):
    """How much one device's update counts in a round."""

    weight: float  # proportional to its examples, from 0 to 1
    discount: float  # below 1 for a stale update; it shrinks this one, and raises no other


class Combined(NamedTuple):
    """What a round's updates come to."""

    change: Weights
    far: frozenset[str] = frozenset()  # the devices whose updates lie unusually far from it


class Aggregator(ABC):
    """The combiner of one round's updates. Register a subclass under `edgefl.aggregators`.

    It must give the same bits whatever the order of arrival.
    """

    Settings: ClassVar[type[PluginSettings] | None] = None

    def __init__(self, job: Job, shapes: Shapes, bound: NormBound) -> None:
        self.job, self.shapes, self.bound = job, shapes, bound

    @abstractmethod
    def add(self, device: str, update: Sparse, weight: UpdateWeight) -> None:
        """Takes a checked update. `edgefl.codecs.sparse.dense` gives it as arrays."""

    @abstractmethod
    def combine(self) -> Combined:
        """Asked once, when the round closes."""
