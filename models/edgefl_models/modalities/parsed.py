"""The base for kinds of input that are parsed from a row's cells, such as a spectrum or a path."""

from abc import abstractmethod
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from edgefl_models.data import Table
from edgefl_models.data.names import listed
from edgefl_models.errors import EdgeflError
from edgefl_models.examples import Batch, Examples, Indexes
from edgefl_models.modalities.base import Modality
from edgefl_models.spec import ModelSpec

UNREADABLE_INPUT = "unreadable input"


class ParsedModality(Modality):
    """A modality whose examples are each parsed from one row. A subclass needs only `parse`:

        class Spectrum(ParsedModality):
            def parse(self, cell):
                return [float(level) for level in cell.split()]

    The shape is that of the sample's first row; override `shape` to need no sample. Rows are
    checked as a file is read, and parsed again for each batch, so only their cells stay in memory.
    """

    @abstractmethod
    def parse(self, *cells: Any) -> ArrayLike:
        """One example, from a row's cell of each of data.inputs.

        Raise ValueError or OSError for a bad one. The user is then told its file and line, except
        in a device's live file, where the row is left out and counted.
        """

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.spec.input_metadata.get("shape", ()))

    def fit(self, sample: Table | None) -> ModelSpec:
        if not self.shape:
            if sample is None or not (filled := sample.filled(self.spec.inputs)).any():
                raise EdgeflError(
                    f'data.modality "{self.spec.modality}" takes its shape from a sample. '
                    "Give a file that has a filled row with --sample."
                )
            shape = self._parsed(sample, int(filled.argmax())).shape
            self.spec = replace(
                self.spec, input_metadata={**self.spec.input_metadata, "shape": shape}
            )
        return super().fit(sample)

    def examples(self, table: Table, usable: NDArray[np.bool_]) -> Examples:
        readable = usable.copy()
        for row in np.flatnonzero(usable).tolist():
            try:
                self._parsed(table, row)
            except EdgeflError:
                if not table.growing:
                    raise
                readable[row] = False
        examples = super().examples(table, readable)
        examples.skipped[UNREADABLE_INPUT] = int(usable.sum() - readable.sum())
        return examples

    def batch(self, table: Table, rows: Indexes) -> Batch:
        return {"values": np.stack([self._parsed(table, row) for row in rows.tolist()])}

    def _parsed(self, table: Table, row: int) -> NDArray[np.float32]:
        columns = table.numbers if self.cells == "number" else table.text
        try:
            parsed = self.parse(*(columns[name][row] for name in self.spec.inputs))
            values = np.array(parsed, np.float32, ndmin=1)
            if not values.size:
                raise ValueError("it has no values")
            if self.shape and values.shape != self.shape:
                raise ValueError(f"its shape is {values.shape}, not {self.shape}")
        except (ValueError, OSError) as error:
            raise EdgeflError(
                f"{table.place(row)}: {listed(self.spec.inputs)} cannot be read as "
                f"{self.spec.modality}: {str(error).rstrip('.'):.200}. Fix the row or remove it."
            ) from error
        return values
