"""The thread that reads data and trains, so that a slow step never delays the network."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from edgefl_device.store import CHOICES
from edgefl_models.package import ModelPackage
from edgefl_models.training.choices import Choices

if TYPE_CHECKING:
    from edgefl_models.training.trainer import Trainer


@dataclass(frozen=True)
class TrainingOptions:
    threads: int = 1
    memory_limit_mb: int | None = None
    code: Path | None = None


class TrainingThread:
    """Devices that one process hosts share it, and take turns."""

    def __init__(self, options: TrainingOptions) -> None:
        self.options = options
        self._trainer: Trainer | None = None
        self._package_hash = b""
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True, name="workshop").start()

    def submit(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)

    def trainer(self, package: ModelPackage, package_hash: bytes) -> Trainer:
        """For tasks only. A device that only serves never gets here, and needs no torch."""
        if self._trainer is None or package_hash != self._package_hash:
            self._trainer, self._package_hash = None, package_hash
            from edgefl.methods.split.model.trainer import trainer_for

            self._trainer = trainer_for(
                package,
                threads=self.options.threads,
                memory_limit_mb=self.options.memory_limit_mb,
                choices=Choices(package.folder.parent / CHOICES),
                code=self.options.code,
            )
        return self._trainer

    def _work(self) -> None:
        while True:
            self._tasks.get()()
