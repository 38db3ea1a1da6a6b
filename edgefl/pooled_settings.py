"""The job's [pooled] table."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

POOLED_EXPERTS = "pooled-experts"


class PooledSettings(Struct, frozen=True, kw_only=True):
    bits: Literal[8, 32] | None = None  # None is 32 where train.bits is, and 8 otherwise
    backbone: Literal["own", "relay"] = "own"
    patience_s: Annotated[float, Meta(ge=1, le=10**5)] = 20.0
