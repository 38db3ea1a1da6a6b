"""The job's [one_shot] table."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

ONE_SHOT = "one-shot"

Gate = Literal["centroids", "generator", "uniform", "average"]


class OneShotSettings(Struct, frozen=True, kw_only=True):
    """None means: choose from the model."""

    gate: Gate | None = None
    top_k: Annotated[int, Meta(ge=1, le=256)] | None = None
    centroids: Annotated[int, Meta(ge=1, le=256)] = 64
    min_cluster: Annotated[int, Meta(ge=2, le=4096)] = 8
    generator_steps: Annotated[int, Meta(ge=1, le=100_000)] | None = None
