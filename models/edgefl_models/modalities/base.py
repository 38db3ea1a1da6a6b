"""The interface of a kind of input."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edgefl_models.data import Columns, Table
from edgefl_models.data.guessing import Cells
from edgefl_models.data.numbers import FAR_SPREADS, LARGEST
from edgefl_models.examples import FAR_OUT, Batch, Examples, Indexes
from edgefl_models.spec import ModelSpec, Scaling
from edgefl_models.tuning import Tuning

if TYPE_CHECKING:
    from torch import nn

TARGET_ROWS = "target_rows"
SCALING_EXAMPLES = 256
_UNSCALED_LIMIT = 1e15


class Modality(ABC):
    """A kind of input: how a file's columns become arrays, and how those enter a model.

    An example is one float32 array of a fixed `shape`, which a batch holds under "values". A
    subclass gives `shape` and `batch`; the rest has defaults. If each example is parsed from one
    row's cells, subclass ParsedModality, which needs a single method.

    Every party builds its own from the model spec, so what they must agree on belongs there: see
    `fit`. Serving loads it too, so its module must not import torch. It may have a `Settings`
    attribute, a PluginSettings subclass, and read its job table with `Settings.of(self.spec)`.
    """

    #: How the input columns are read. A "path" is relative to the data file, and arrives absolute.
    cells: ClassVar[Cells] = "text"
    #: True only for text, whose batches hold token "ids" and a "mask" in place of "values".
    reads_tokens: ClassVar[bool] = False
    #: Whether an example spans data.window rows.
    windowed: ClassVar[bool] = False

    def __init__(self, spec: ModelSpec, folder: Path | None = None) -> None:
        """`folder` is the model package's. It is left out where no data will be read."""
        self.spec, self.folder = spec, folder

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """Of one example. Values are standardized along the last axis, so channels go there."""

    @abstractmethod
    def batch(self, table: Table, rows: Indexes) -> Batch:
        """The model's inputs for these rows: {"values": float32 of (len(rows), *shape)}."""

    @property
    def channels(self) -> tuple[str, ...]:
        """The column behind each place on an example's last axis, where columns stand there."""
        return self.spec.inputs

    def columns(self) -> Columns:
        """The columns that `batch` and `examples` need."""
        inputs, missing = self.spec.inputs, self.spec.data.missing or ()
        if self.cells == "number":
            return Columns(numbers=inputs, missing=missing)
        return Columns(text=inputs, paths=inputs if self.cells == "path" else (), missing=missing)

    def fit(self, sample: Table | None) -> ModelSpec:
        """Runs once, at the gateway, and returns the spec with what devices must agree on.

        That is `input_scaling`, and any JSON values of the modality's own in `input_metadata`.
        """
        parts = [np.empty((0, self.shape[-1]), np.float32)]
        if sample is not None:
            batches = self.examples(sample, sample.filled(self.spec.inputs)).batches
            parts += [b["values"].reshape(-1, self.shape[-1]) for b in batches(1, SCALING_EXAMPLES)]
        return replace(self.spec, input_scaling=Scaling.fit(np.concatenate(parts).T))

    def load(self) -> None:
        """Reads what it needs of the package's folder now, as a newer release may replace it."""
        return

    def examples(self, table: Table, usable: NDArray[np.bool_]) -> Examples:
        """One for each usable row. A batch's TARGET_ROWS tell the task where their targets are."""
        usable, far = self._without_far_out(table, usable)
        kept = np.flatnonzero(usable)

        def take(indexes: Indexes, _: object) -> Batch:
            return {**self.batch(table, kept[indexes]), TARGET_ROWS: kept[indexes]}

        return Examples(len(kept), take, {FAR_OUT: far})

    def files_have_changed(self) -> bool:
        """Whether a file that a growing table names has come, gone or changed since `examples`."""
        return False

    def irregular(self, table: Table) -> dict[str, int]:
        """Counts, by cause, of what is unusual in a table and yet does not stop its use."""
        return {}

    def _has_targets(self, table: Table) -> bool:
        return self.spec.data.target in {*table.text, *table.numbers}

    def _without_far_out(
        self, table: Table, usable: NDArray[np.bool_]
    ) -> tuple[NDArray[np.bool_], int]:
        """Takes out, and counts, the rows with a number that would wreck training."""
        spec, before = self.spec, np.count_nonzero(usable)
        scaled = (self.channels, spec.input_scaling), ([str(spec.data.target)], spec.target_scaling)
        for names, scaling in scaled if self._has_targets(table) else ():
            if scaling and len(names) == len(scaling.centre):
                for name, centre, spread in zip(names, scaling.centre, scaling.spread, strict=True):
                    if name not in table.numbers:
                        continue
                    # A spread of 1 stands for none: no sample showed the column's size.
                    limit = _UNSCALED_LIMIT if spread == 1 else FAR_SPREADS * spread
                    low, high = max(centre - limit, -LARGEST), min(centre + limit, LARGEST)
                    if (far := (table.numbers[name] < low) | (table.numbers[name] > high)).any():
                        usable = usable & ~far
        return usable, int(before - np.count_nonzero(usable))

    def record(self, examples: Examples, index: int, random: np.random.Generator) -> Batch:
        """One example for DP-SGD. It must hold nothing of the rows of any other example."""
        return examples.take(np.array([index]), random)

    def first_layer(self) -> nn.Module:
        """The built-in models' embedding: standardized (B, *shape) -> (B, tokens, model.width).

        The module has that count as its attribute `tokens`, at most `max_tokens`, and makes its
        weights with edgefl_models.parameters.parameter. By default a vector is projected to a few
        tokens, and anything larger is cut into patches along its first axis.
        """
        from edgefl_models.modalities.embeddings import PatchEmbedding, RowEmbedding

        embedding = RowEmbedding if len(self.shape) == 1 else PatchEmbedding
        return embedding(self.shape, self.spec.model.width, self.tuning)

    @property
    def max_tokens(self) -> int:
        """The most tokens that one example becomes. It bounds the messages that carry them."""
        return max(self.tuning.row_tokens, self.tuning.patches)

    @property
    def tuning(self) -> Tuning:
        """How a model that starts from scratch is initialized and trained on this input."""
        return Tuning(label_smoothing=0.05)

    @property
    def input_names(self) -> Sequence[str]:
        """The inputs of the exported graph."""
        return ["values"]

    def probe_batch(self, rows: int) -> Batch:
        """Made-up inputs for export and for a release's probe, the same on every machine."""
        scaling = self.spec.input_scaling
        assert scaling is not None
        values = wave(rows, *self.shape) * scaling.spread + scaling.centre
        return {"values": values.astype(np.float32)}

    def largest_batch(self, rows: int) -> Batch:
        """Blank inputs that need as much memory as any can."""
        return {"values": np.zeros((rows, *self.shape), np.float32)}

    def describe(self) -> str:
        """For messages. A bundle can start a job only if both describe their inputs alike."""
        return f"{self.spec.modality} inputs of the shape {self.shape}"


def wave(*shape: int) -> NDArray[np.float32]:
    """Varied values from -1 to 1, with the same bits on every CPU."""
    return (np.arange(np.prod(shape)) * 37 % 101 / 50 - 1).astype(np.float32).reshape(shape)
