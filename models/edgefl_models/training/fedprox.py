"""FedProx (Li et al., 2020): a proximal term limits client drift on non-IID data."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from edgefl_models.plugins import HasTables, PluginSettings
from edgefl_models.training.local_update import LocalRound, LocalUpdate


class FedProxSettings(PluginSettings, frozen=True, kw_only=True):
    """The job's [fedprox] table."""

    table = "fedprox"

    mu: Annotated[float, Meta(ge=0, le=1000)] = 0.01


@dataclass(frozen=True)
class FedProx(LocalUpdate):
    """Local steps whose loss has the term mu / 2 * |weights - the round's first weights|^2.

    The term is of the exact weights, as quantized ones hide a small drift. The loss that is
    reported leaves it out, so that it compares with plain training's.
    """

    Settings = FedProxSettings

    mu: float

    @classmethod
    def from_job(cls, job: HasTables) -> "FedProx":
        return cls(FedProxSettings.of(job).mu)

    def gradient(self, local: LocalRound) -> float:
        loss = super().gradient(local)
        if self.mu:  # Adam skips a weight without a gradient, but not one whose gradient is 0
            local.add_to_gradient(local.drift(), self.mu)
        return loss
