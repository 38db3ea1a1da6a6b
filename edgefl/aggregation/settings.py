"""The job's [aggregate] table."""

from typing import Annotated, Literal

from msgspec import Meta, Struct


class AggregateSettings(Struct, frozen=True, kw_only=True):
    """Without `norm_bound`, the bound follows the usual norm. With 0 there is none."""

    rule: Literal["mean", "median", "trimmed-mean", "krum"] = "mean"
    norm_bound: Annotated[float, Meta(ge=0, le=10**9)] | None = None
    bad_share: Annotated[float, Meta(gt=0, lt=0.5)] = 0.2
    weight_cap: Annotated[float, Meta(ge=1, le=1000)] = 4.0
