"""FedAdam (Reddi et al., 2021, "Adaptive Federated Optimization")."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta

from edgefl.aggregation.server_optimizer import Floats, ServerOptimizer
from edgefl.job import Job
from edgefl.job.conflicts import ruled_out
from edgefl_models.plugins import PluginSettings


class AdaptiveSettings(PluginSettings, frozen=True, kw_only=True):
    """The [fedopt] table, for FedAdam and FedYogi. A smaller `tau` adapts more."""

    table = "fedopt"

    lr: Annotated[float, Meta(gt=0, le=10)] = 0.01
    beta1: Annotated[float, Meta(ge=0, lt=1)] = 0.6
    beta2: Annotated[float, Meta(ge=0, lt=1)] = 0.99
    tau: Annotated[float, Meta(ge=1e-12, le=1)] = 1e-3


class FedAdam(ServerOptimizer):
    """Adam on the gateway, without bias correction, as in the paper."""

    Settings: ClassVar[type[AdaptiveSettings]] = AdaptiveSettings

    @classmethod
    def conflicts(cls, job: Job) -> Iterator[str]:
        subject = f'aggregate.optimizer "{job.aggregate.optimizer}"'
        return ruled_out(job, subject, {"exchange.momentum": "has fedopt.beta1"})

    def step(self, change: Floats, state: dict[str, Floats]) -> Floats:
        given = self.Settings.of(self.job)
        mean = state.get("mean", np.zeros_like(change))
        variance = state.get("variance", np.full_like(change, given.tau**2))
        state["mean"] = given.beta1 * mean + (1 - given.beta1) * change
        state["variance"] = variance + (1 - given.beta2) * self.drift(variance, change**2)
        return given.lr * state["mean"] / (np.sqrt(state["variance"]) + given.tau)

    def drift(self, variance: Floats, square: Floats) -> Floats:
        """Where the second moment heads."""
        return square - variance
