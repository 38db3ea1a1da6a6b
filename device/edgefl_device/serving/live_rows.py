"""Saves a live stream's rows for training."""

import logging
import math
import time

import numpy as np

from edgefl_device.serving.posted_rows import with_contents
from edgefl_device.serving.row_folder import SEGMENTS, RowFolder, TooManyRows
from edgefl_models.data import Columns
from edgefl_models.data.lines import BadRow
from edgefl_models.data.media import MEDIA
from edgefl_models.data.table import STREAM_KEY
from edgefl_models.serving.streams.stream import Row, parse_cells
from edgefl_models.tasks.base import Task

log = logging.getLogger(__name__)

# A card wears with each write, and a power cut costs the rows since the last one.
FLUSH_AFTER_S = 5.0
MAX_UNSAVED_BYTES = 2**18


class RowSaver:
    """A buffer before the folder of rows. It takes only rows that the job can learn from."""

    def __init__(self, folder: RowFolder) -> None:
        self.saved = 0
        self._folder = folder
        self._task: Task | None = None
        self._columns = Columns()
        self._rows: list[dict[str, object]] = []
        self._bytes, self._since, self._problem = 0, math.inf, ""

    def add(self, row: Row, task: Task) -> None:
        if task is not self._task:
            self.flush()
            self._task, self._columns = task, task.columns()
        columns, data = self._columns, task.spec.data
        needs_target = data.target and data.target not in columns.optional
        has_inputs = any(row.cells.get(name) for name in task.spec.inputs)
        if not row.run or not has_inputs:
            return
        if columns.paths and (row.problem or task.spec.modality not in MEDIA):
            return
        if needs_target and not row.cells.get(str(data.target)):
            return
        try:
            saved = with_contents(parse_cells(row, columns), task)
        except (BadRow, ValueError):
            return
        for name in columns.numbers:  # in as few digits as give the same float32
            saved[name] = float(str(np.float32(saved[name])))  # type: ignore[arg-type]
        if data.window:
            saved |= {data.group: row.series} if data.group else {}
            saved |= {columns.time: row.cells.get(columns.time)} if columns.time else {}
            saved[STREAM_KEY] = row.run
        self._rows.append(saved)
        self._bytes += sum(len(name) + _size(cell) + 6 for name, cell in saved.items())
        self._since = min(self._since, time.monotonic())
        if self._bytes > min(MAX_UNSAVED_BYTES, self._folder.max_bytes // SEGMENTS):
            self.flush()

    def flush_if_due(self) -> None:
        if time.monotonic() - self._since > FLUSH_AFTER_S:
            self.flush()

    def flush(self) -> None:
        """A full disk costs these rows, and no answer."""
        rows, self._rows, self._bytes, self._since = self._rows, [], 0, math.inf
        try:
            if rows:
                self._folder.append(rows, optional=(STREAM_KEY, self._columns.time))
                self.saved, self._problem = self.saved + len(rows), ""
        except (OSError, TooManyRows) as error:
            if self._problem != type(error).__name__:
                log.warning("rows are not being saved in %s: %s", self._folder.folder, error)
            self._problem = type(error).__name__


def _size(cell: object) -> int:
    return len(cell if isinstance(cell, bytes) else str(cell))
