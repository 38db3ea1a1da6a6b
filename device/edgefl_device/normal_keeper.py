"""Keeps a device's own scaling and threshold up to date while no round reads its data."""

import logging
import math
from pathlib import Path

from edgefl_device.learner import DataSource, data_files
from edgefl_models.serving.own_normal import OwnNormal, needs_normal
from edgefl_models.tasks.base import Task

log = logging.getLogger(__name__)

LOOK_AGAIN_AFTER_S = 60.0


class NormalKeeper:
    """For a device whose job is done, or that declines to train, and still has to answer."""

    def __init__(self, folder: Path, task: Task, source: DataSource | None) -> None:
        self._normal, self._task = OwnNormal(folder), task
        self._source = source if needs_normal(task) else None
        self.has_looked = self._source is None
        self._look_at, self._problem = 0.0, ""

    def on_tick(self, now: float) -> None:
        if not (source := self._source) or now < self._look_at:
            return

        def look() -> None:
            try:
                problem = self._normal.refresh(self._task, source.path, data_files(source.path))
            except OSError as error:
                problem = str(error)
            finally:
                self._look_at, self.has_looked = now + LOOK_AGAIN_AFTER_S, True
            if problem and problem != self._problem:
                log.warning("cannot fit this device's own scaling: %s", problem)
            self._problem = problem

        self._look_at = math.inf
        source.training_thread.submit(look)
