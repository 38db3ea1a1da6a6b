"""The thread that reads data and trains, so that a slow step never delays the network."""

from __future__ import annotations

import queue
from collections.abc import Callable
from typing import TYPE_CHECKING

from edgefl.console import TorchThread
from edgefl.methods import Method
from edgefl.roles.device import CHOICES
from edgefl.training.local import TrainingOptions
from edgefl_models.choices import Choices
from edgefl_models.package import ModelPackage

if TYPE_CHECKING:
    from edgefl_models.training.trainer import Trainer


class TrainingThread(TorchThread):
    """The thread that trains. Devices that one process hosts share it, and take turns."""

    def __init__(self, options: TrainingOptions) -> None:
        super().__init__(daemon=True, name="training")
        self.options = options
        self._trainer: Trainer | None = None
        self._built_for: object = None
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.start()

    def submit(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)

    def close(self) -> None:
        """It ends after the task in hand, which nothing waits for."""
        self._tasks.put(None)

    def trainer(self, method: Method, package: ModelPackage, package_hash: bytes) -> Trainer:
        """For tasks only. A device that only serves never gets here, and needs no torch."""
        if self._trainer is None or self._built_for != (method.job, package_hash):
            self._trainer, self._built_for = None, (method.job, package_hash)
            choices = Choices(package.folder.parent / CHOICES)
            self._trainer = method.trainer(package, choices=choices, **self.options._asdict())
        return self._trainer

    def run(self) -> None:
        for task in iter(self._tasks.get, None):
            task()
