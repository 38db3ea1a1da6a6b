"""What every task provides: the way from a file to batches, and from outputs to answers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edgefl_models.data import Table, read_table
from edgefl_models.errors import EdgeflError
from edgefl_models.examples import Batch, Examples
from edgefl_models.graphs import Engine
from edgefl_models.scores import Score
from edgefl_models.spec import ModelSpec, Role
from edgefl_models.text.encoding import TextEncoder

Answer = dict[str, object]

EMPTY_CELL = "empty cell"


class Columns(NamedTuple):
    text: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


class Task(ABC):
    role: ClassVar[Role]
    head: ClassVar[str]  # the torch module that puts outputs and a loss on a backbone
    default_inputs: ClassVar[tuple[str, ...]] = ("text",)
    default_target: ClassVar[str | None] = None  # None: the task has no target column
    default_max_tokens: ClassVar[int] = 128
    scoring_batch: ClassVar[int] = 32

    def __init__(self, spec: ModelSpec, folder: Path) -> None:
        self.spec, self.folder = spec, folder

    @cached_property
    def encoder(self) -> TextEncoder:
        return TextEncoder(self.folder, self.spec)

    @property
    def target(self) -> str:
        assert self.spec.data.target is not None
        return self.spec.data.target

    def resolve_columns(self, sample: Path | None) -> ModelSpec:
        """Checks the job's columns, and decides what kind of input they are."""
        spec, wanted = self.spec, len(self.default_inputs)
        if len(spec.inputs) != wanted or spec.data.window:
            raise EdgeflError(
                f"The task {spec.task} takes {wanted} text column(s) and no data.window. "
                f"Set data.inputs, as in {list(self.default_inputs)}."
            )
        return replace(spec, input_kind="text")

    def resolve_values(self, sample: Table | None) -> ModelSpec:
        """Fixes what devices must agree on, such as labels and scaling."""
        return self.spec

    def input_columns(self) -> Columns:
        return Columns(text=self.spec.inputs)

    def columns(self) -> Columns:
        """The inputs and the target."""
        return self.input_columns()

    def read(self, path: Path, *, growing: bool = False) -> Table:
        return read_table(path, **self.columns()._asdict(), growing=growing)

    def texts(self, sample: Table) -> list[str]:
        """What a vocabulary is trained on."""
        return [text for name in self.spec.inputs for text in sample.text[name].values]

    @abstractmethod
    def examples(self, table: Table) -> Examples:
        """The rows that can be learned from. The others are counted in `skipped`."""

    @abstractmethod
    def predict(self, engine: Engine, table: Table) -> Iterator[Answer]:
        """Runs each row alone, so that no bit of its answer depends on another row."""

    @abstractmethod
    def score(self, engine: Engine, batches: Iterable[Batch]) -> Score: ...


def filled(table: Table, names: Iterable[str]) -> NDArray[np.bool_]:
    """Which rows have something in every one of these columns."""
    rows = np.ones(table.rows, bool)
    for name in names:
        if name in table.numbers:
            rows &= np.isfinite(table.numbers[name])
        else:
            column = table.text[name]
            rows &= np.array([bool(text.strip()) for text in column.values], bool)[column.codes]
    return rows
