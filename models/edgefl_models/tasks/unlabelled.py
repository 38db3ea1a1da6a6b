"""What the tasks share that learn from a series' own rows."""

from pathlib import Path
from typing import ClassVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edgefl_models.data import Table
from edgefl_models.data.guessing import with_default_window
from edgefl_models.data.numbers import far_out
from edgefl_models.errors import EdgeflError
from edgefl_models.examples import FAR_OUT
from edgefl_models.modalities.series import SeriesModality
from edgefl_models.modalities.windows import Cut
from edgefl_models.spec import LIMITS, ModelSpec
from edgefl_models.tasks.base import EMPTY_CELL
from edgefl_models.tasks.normal import DEVICE_SCALING
from edgefl_models.tasks.pooled import PooledTask
from edgefl_models.tuning import TUNING


class UnlabelledTask(PooledTask):
    """A task on overlapping windows of numbers, which a device scales by its own rows."""

    modality: SeriesModality
    default_inputs = ()
    default_model = (("width", 32),)
    scales_each_series = True
    scoring_batch = 64
    tuning_name: ClassVar[str]

    @property
    def cut(self) -> Cut:
        return Cut(self.modality.shape[0], self.stride or 1)

    @property
    def span(self) -> int:
        """The rows that one example is made of."""
        return self.modality.shape[0]

    def resolve_columns(self, sample: Path | None) -> ModelSpec:
        name, data = self.spec.task, with_default_window(self.spec.data)
        if not data.inputs:
            raise EdgeflError(
                "The job has no columns. List them in data.inputs, or give a file with --sample."
            )
        if data.modality not in (None, "series"):
            raise EdgeflError(f"The task {name} reads windows of numbers. Remove data.modality.")
        if data.categories:
            raise EdgeflError(
                f'The task {name} reads numbers, and "{data.categories[0]}" holds categories. '
                "Leave it out of data.inputs. If it names the series, make it data.group."
            )
        return replace(self.spec, data=data).with_modality("series")

    def resolve_values(self, sample: Table | None) -> ModelSpec:
        """A reading far from the sample's is no reason to withhold these tasks' answers."""
        spec = super().resolve_values(sample)
        features = spec.features | {TUNING: self.tuning_name}
        if spec.data.scaling is None:  # a device without rows of its own takes the sample's scaling
            features[DEVICE_SCALING] = {"required": sample is None}
        return replace(spec, input_metadata=spec.input_metadata | {LIMITS: {}}, features=features)

    def learnable_rows(self, table: Table) -> tuple[NDArray[np.bool_], dict[str, int]]:
        """Those that are whole and hold no error code, and how many others there are, by cause."""
        whole = table.filled(self.spec.inputs)
        far = whole & np.any([far_out(table.numbers[name]) for name in self.spec.inputs], 0)
        return whole & ~far, {EMPTY_CELL: int((~whole).sum()), FAR_OUT: int(far.sum())}
