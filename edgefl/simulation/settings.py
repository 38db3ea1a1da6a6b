"""The job's [simulate] table."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct, structs

from edgefl.harness.faults import Faults
from edgefl_models.plugins import PluginSettings

MAX_SIMULATED_DEVICES = 2000

Count = Annotated[int, Meta(ge=0, le=MAX_SIMULATED_DEVICES)]
Seconds = Annotated[float, Meta(ge=0, le=10**7)]


class ByzantineDevices(Struct, frozen=True, kw_only=True):
    """The [simulate.bad] table: how many devices misbehave in each way."""

    flipped: Count = 0
    scaled: Count = 0
    noise: Count = 0

    @property
    def count(self) -> int:
        return sum(structs.astuple(self))

    def among(self, names: Sequence[str]) -> dict[str, str]:
        """The fault of each Byzantine device. They are the fleet's last."""
        faults = [fault for fault, count in structs.asdict(self).items() for _ in range(count)]
        return dict(zip(names[len(names) - len(faults) :], faults, strict=True))


class SimulateSettings(PluginSettings, frozen=True, kw_only=True):
    """The [simulate] table: the simulated devices, their data and their faults."""

    table = "simulate"

    devices: Annotated[int, Meta(ge=1, le=MAX_SIMULATED_DEVICES)] | None = None
    partition: str = "iid"
    sample: str | None = None  # rows that may be public, as a gateway's --sample
    workers: Annotated[int, Meta(ge=1, le=256)] | None = None
    training_s: tuple[Seconds, ...] = ()
    faults: Faults = Faults()
    bad: ByzantineDevices = ByzantineDevices()
