"""Tabular input."""

import numpy as np
from msgspec.structs import replace

from edgefl_models.data import Table
from edgefl_models.data.numbers import far_out
from edgefl_models.examples import Batch, Indexes
from edgefl_models.modalities.base import Modality
from edgefl_models.spec import ModelSpec, Scaling


class TableModality(Modality):
    """A row of numbers, one from each input column."""

    cells = "number"

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.spec.inputs),)

    def batch(self, table: Table, rows: Indexes) -> Batch:
        return {"values": np.stack([table.numbers[name][rows] for name in self.spec.inputs], -1)}

    def fit(self, sample: Table | None) -> ModelSpec:
        """Scales by all of the sample's rows, as they are in memory already."""
        return replace(self.spec, input_scaling=column_scaling(sample, self.spec.inputs))

    def describe(self) -> str:
        return ", ".join(self.spec.inputs)


def column_scaling(sample: Table | None, names: tuple[str, ...]) -> Scaling:
    nothing = np.empty(0, np.float32)
    columns = (nothing if sample is None else sample.numbers[name] for name in names)
    return Scaling.fit(column[~far_out(column)] for column in columns)
