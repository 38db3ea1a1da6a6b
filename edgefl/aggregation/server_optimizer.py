"""What turns a round's combined update into the step that everyone applies."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from edgefl.job import Job
from edgefl_models.plugins import PluginSettings

Floats = NDArray[np.float32]


class ServerOptimizer(ABC):
    """The gateway's optimizer. Register a subclass under `edgefl.server_optimizers`.

    Only the gateway needs it installed. `momentum` is exchange.momentum, or the codec's default.
    """

    Settings: ClassVar[type[PluginSettings] | None] = None

    def __init__(self, job: Job, momentum: float) -> None:
        self.job, self.momentum = job, np.float32(momentum)

    @classmethod
    def conflicts(cls, job: Job) -> Iterator[str]:
        """Why the job cannot use this optimizer. One text a cause."""
        return iter(())

    @abstractmethod
    def step(self, change: Floats, state: dict[str, Floats]) -> Floats:
        """One tensor's step, from the round's combined change of it.

        `state` starts empty, and is that tensor's own. What is left in it is committed with the
        round, under names that hold no slash and are not "residual".
        """
