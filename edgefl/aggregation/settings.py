"""The job's [aggregate] table."""

from typing import Annotated, Literal

from msgspec import Meta, Struct


class AggregateSettings(Struct, frozen=True, kw_only=True):
    rule: Literal["mean", "median", "trimmed-mean", "krum"] = "mean"
    weight_cap: Annotated[float, Meta(ge=1, le=1000)] = 4.0
