"""The job's [privacy] table."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from edgefl_models.settings import TrainSettings
from edgefl_models.weights import Shapes

RECORD_CLIP = 1.0
# Adam moves a weight by up to its rate in a step. Most updates reach this part of that.
UPDATE_REACH = 0.25
USUAL_LR = 1e-3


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

    def update_bound(self, train: TrainSettings, shapes: Shapes) -> float:
        """The norm to which the device level clips an update."""
        values = sum(map(math.prod, shapes.values()))
        return self.clip or UPDATE_REACH * (train.lr or USUAL_LR) * train.steps * math.sqrt(values)
