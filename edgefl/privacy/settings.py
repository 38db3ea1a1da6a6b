"""The job's [privacy] table."""

from typing import Annotated, Literal

from msgspec import Meta, Struct


class PrivacySettings(Struct, frozen=True, kw_only=True):
    """Without `epsilon` there is no differential privacy."""

    secure_sum: bool = False
    threshold: Annotated[int, Meta(ge=2, le=100_000)] = 3
    unit: Literal["record", "device"] = "record"
    epsilon: Annotated[float, Meta(gt=0, le=1000)] | None = None
    delta: Annotated[float, Meta(gt=0, lt=1)] = 1e-5
    clip: Annotated[float, Meta(gt=0, le=10**6)] | None = None
    method: Literal["dp-fedavg", "dp-fedsam", "dp-blur-lus"] = "dp-fedavg"

    @property
    def protects_records(self) -> bool:
        return self.epsilon is not None and self.unit == "record"

    @property
    def protects_devices(self) -> bool:
        return self.epsilon is not None and self.unit == "device"
