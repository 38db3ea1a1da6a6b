"""The job's [exchange] table, and what a codec promises."""

from typing import Annotated, NamedTuple, Protocol

from msgspec import Meta, Struct

from edgefl_models.weights import Weights

Share = Annotated[float, Meta(gt=0, le=1)]
Kilobytes = Annotated[float, Meta(ge=1, le=200_000)]


class ExchangeSettings(Struct, frozen=True, kw_only=True):
    """None means: choose from what is trained."""

    codec: str = "kmeans"
    ratio: Share = 0.25
    momentum: Annotated[float, Meta(ge=0, lt=1)] | None = None
    keep_up: Share | None = None
    keep_down: Share | None = None
    centroids: Annotated[int, Meta(ge=2, le=256)] | None = None
    kb_up: Kilobytes | None = None
    kb_down: Kilobytes | None = None


class Codec(Protocol):
    """Holds no state: residuals and momentum belong to the caller."""

    def plan(self, weights: Weights, round_number: int) -> bytes:
        """What all encoders of a round must agree on. The gateway makes it; it may be empty."""

    def encode(self, update: Weights, plan: bytes) -> bytes:
        """The same bytes for the same input. Raises PayloadError if a value is not finite."""

    def decode(self, payload: bytes) -> Weights:
        """The job's shapes and finite values, the same bits on every CPU, or PayloadError."""


class Exchange(NamedTuple):
    """The plan that `up` makes goes to both encoders. The momentum is Nesterov's."""

    up: Codec
    down: Codec
    momentum: float
