"""The job's [simulate.bad] table: how many of a simulation's devices misbehave, and how."""

from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0, le=2000)]


class BadDevices(Struct, frozen=True, kw_only=True):
    flipped: Count = 0
    scaled: Count = 0
    noise: Count = 0
