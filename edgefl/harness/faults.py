"""The job's [simulate.faults] table. Every fault is off by default."""

from typing import Annotated

from msgspec import Meta, Struct

Share = Annotated[float, Meta(ge=0, le=1)]
Seconds = Annotated[float, Meta(ge=0, le=86_400)]


class Faults(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A link's faults. The first four are shares of its MQTT messages, in each direction."""

    lost: Share = 0.0
    repeated: Share = 0.0
    reordered: Share = 0.0
    corrupted: Share = 0.0
    delay_s: Seconds = 0.0  # one way
    bytes_per_s: Annotated[int, Meta(ge=1)] | None = None  # for each connection and direction
    cut_every_s: Annotated[float, Meta(gt=0, le=86_400)] | None = None  # time up between cuts
    cut_for_s: Seconds = 1.0
    away: Annotated[float, Meta(ge=0, lt=1)] = 0.0  # share of the devices absent in each round

    @property
    def on_link(self) -> bool:
        """Whether any of them needs a faulty link."""
        return self != Faults(away=self.away, cut_for_s=self.cut_for_s)
