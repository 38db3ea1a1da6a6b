"""Tasks that give one answer for a text, a pair of texts, a row of numbers or a window."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edgefl_models.data import Table, column_kinds
from edgefl_models.errors import EdgeflError
from edgefl_models.examples import TOO_FEW_FOR_A_WINDOW, Batch, Examples, Indexes
from edgefl_models.spec import ModelSpec, Scaling
from edgefl_models.tasks.base import Columns, Task
from edgefl_models.tasks.windows import cut_windows

Targets = Callable[[Indexes], NDArray[Any]]


class PooledTask(Task):
    role = "encoder"
    default_target = "label"

    def resolve_columns(self, sample: Path | None) -> ModelSpec:
        spec = self.spec
        if spec.data.modality or spec.data.window:
            return spec.with_modality(spec.data.modality or "series")
        kinds = {} if sample is None else column_kinds(sample, wanted=spec.inputs)
        is_number = [kinds.get(name) == "number" for name in spec.inputs]
        as_numbers = len(is_number) > 2 or all(is_number)
        return spec.with_modality("table" if as_numbers else "text")

    def resolve_values(self, sample: Table | None) -> ModelSpec:
        if self.spec.input_kind == "text":
            return self.spec
        return replace(self.spec, input_scaling=fit_scaling(sample, self.spec.inputs))

    def input_columns(self) -> Columns:
        data, inputs = self.spec.data, self.spec.inputs
        if self.spec.input_kind == "text":
            return Columns(text=inputs)
        group = (data.group,) if data.window and data.group else ()
        return Columns(text=group, numbers=inputs, optional=group)

    def questions(self, table: Table) -> Examples:
        """Every row, or every window, without a target."""
        examples = self.select(table, np.ones(table.rows, bool), None, {})
        if table.rows and not examples:
            raise EdgeflError(
                f"{table.place(0)}: the model needs {self.spec.data.window} readings in a "
                "row from one recording, and no recording is that long. Give it more readings."
            )
        return examples

    def select(
        self,
        table: Table,
        usable: NDArray[np.bool_],
        targets: Targets | None,
        skipped: dict[str, int],
    ) -> Examples:
        """Makes examples of the usable rows. `targets` looks up the targets of a table's rows."""
        data, inputs = self.spec.data, self.spec.inputs

        def numbers(rows: Indexes) -> Batch:
            return {"values": np.stack([table.numbers[name][rows] for name in inputs], axis=-1)}

        def with_targets(batch: Batch, rows: Indexes) -> Batch:
            return batch if targets is None else {**batch, "target": targets(rows)}

        if size := data.window:
            windows = cut_windows(size, usable, table.text.get(data.group or ""), table.gaps)

            def take_windows(indexes: Indexes, random: np.random.Generator | None) -> Batch:
                rows = windows.first_rows(indexes, random)[:, None] + np.arange(size)
                return with_targets(numbers(rows), rows[:, size // 2])

            skipped = {**skipped, TOO_FEW_FOR_A_WINDOW: windows.rows_in_short_runs}
            return Examples(len(windows.starts), take_windows, skipped)

        kept = np.flatnonzero(usable)

        def take_rows(indexes: Indexes, _: object) -> Batch:
            rows = kept[indexes]
            if self.spec.input_kind == "rows":
                return with_targets(numbers(rows), rows)
            texts = [[table.text[name][row] for row in rows.tolist()] for name in inputs]
            return with_targets(self.encoder.batch(*texts), rows)

        return Examples(len(kept), take_rows, skipped)


def fit_scaling(sample: Table | None, names: tuple[str, ...]) -> Scaling:
    centres, spreads = [], []
    for name in names:
        values = np.empty(0) if sample is None else sample.numbers[name]
        values = values[np.isfinite(values)]
        centres.append(float(values.mean(dtype=np.float64)) if len(values) else 0.0)
        varies = len(values) and values.min() < values.max()
        spreads.append(float(values.std(dtype=np.float64)) if varies else 1.0)
    return Scaling(tuple(centres), tuple(spreads))
