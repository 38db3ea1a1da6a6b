"""Tasks that give one answer for a whole input, of any modality."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgefl_models.data import Table, column_kinds
from edgefl_models.data.guessing import input_cells
from edgefl_models.errors import EdgeflError
from edgefl_models.examples import Batch, Examples, Indexes
from edgefl_models.modalities import MODALITIES
from edgefl_models.modalities.base import TARGET_ROWS
from edgefl_models.spec import ModelSpec
from edgefl_models.tasks.base import Task
from edgefl_models.tasks.doubts import Doubt, InputCheck


class PooledTask(Task):
    """A task with one answer for each example that the job's modality makes."""

    role = "encoder"
    default_target = "label"

    def resolve_columns(self, sample: Path | None) -> ModelSpec:
        data = self.spec.data
        if not (name := data.modality or (data.window and "series")):
            kinds = {} if sample is None else column_kinds(sample, wanted=self.spec.inputs)
            name = "table" if input_cells(data, kinds) == "number" else "text"
        modality = MODALITIES[name]
        if modality.windowed != bool(data.window):
            advice = "Set" if modality.windowed else "Remove"
            raise EdgeflError(f'data.modality is "{name}". {advice} data.window, or change it.')
        if modality.reads_tokens and len(self.spec.inputs) > 2:
            raise EdgeflError(f'data.modality is "{name}". Name one or two columns in data.inputs.')
        return self.spec.with_modality(name)

    def questions(self, table: Table) -> Examples:
        """Every row, or every window, without a target."""
        examples = self.modality.examples(table, np.ones(table.rows, bool))
        if table.rows and not examples:
            raise EdgeflError(
                f"{table.place(0)}: the model needs {self.spec.data.window} readings in a "
                "row from one recording, and no recording is that long. Give it more readings."
            )
        return examples

    def doubts(self, check: InputCheck, table: Table) -> Iterator[Doubt]:
        if self.modality.reads_tokens:
            return super().doubts(check, table)
        return (check.numbers(batch["values"]) for batch in self.questions(table).batches(1))

    def select(
        self,
        table: Table,
        usable: NDArray[np.bool_],
        targets: Callable[[Indexes], NDArray[Any]],
        skipped: dict[str, int],
    ) -> Examples:
        """Makes examples of the usable rows. `targets` looks up the targets of a table's rows."""
        inputs = self.modality.examples(table, usable)

        def take(indexes: Indexes, random: np.random.Generator | None) -> Batch:
            batch = inputs.take(indexes, random)
            batch["target"] = targets(batch.pop(TARGET_ROWS))
            return batch

        return Examples(len(inputs), take, skipped | inputs.skipped)
