"""What a codec promises if its payloads are to be added up, plainly or under masks."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from edgefl.codecs.base import Codec
from edgefl.codecs.payload import PayloadError
from edgefl.codecs.ring import Numbers, Ring
from edgefl.codecs.sparse import Sparse
from edgefl_models.weights import Weights


class Projected(NamedTuple):
    """A device's numbers, packed by the plan's ring, and what they leave out of its update."""

    payload: bytes
    residual: Weights


class OpenedSum(NamedTuple):
    """What a round's sum stands for. With a `fault`, `mean` is empty and nothing may change."""

    mean: Weights
    notes: dict[str, float]
    fault: str = ""


class LinearCodec(Codec):
    """A codec by which every device sends the same linear function of its update.

    `shared` is the weights from which the round starts. A device's `weight` is its part of the
    round: those of all who are called add up to 1.
    """

    linear = True

    @abstractmethod
    def plan_sum(
        self, shared: Weights, round_number: int, notes: Mapping[str, float], devices: int
    ) -> bytes:
        """What all must agree on. `notes` are the last sum's; at first there are none."""

    @abstractmethod
    def ring(self, plan: bytes) -> Ring:
        """The layout of the numbers that are added up. Raises PayloadError."""

    @abstractmethod
    def project(self, update: Weights, shared: Weights, plan: bytes, weight: float) -> Projected:
        """The same bytes for the same input. Raises PayloadError if a value is not finite."""

    @abstractmethod
    def open_sum(
        self, total: Numbers, shared: Weights, plan: bytes, weights: Sequence[float]
    ) -> OpenedSum:
        """The weighted mean of the updates that arrived, which had these `weights`.

        Only the ring's low bits of `total` count.
        """

    def refitted(self, shared: Weights, step: Sparse, seed: bytes) -> Weights:
        """What follows each step and lies among the shared weights, the same bits on every CPU.

        The names start with `basis.PREFIX`.
        """
        return {}

    def encode(self, update: Weights, plan: bytes) -> bytes:
        raise PayloadError("this codec's updates exist only as part of a sum")

    def decode(self, payload: bytes) -> Weights:
        raise PayloadError("this codec's updates exist only as part of a sum")
