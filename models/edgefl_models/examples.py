"""A file's rows in the form that a job's model takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from edgefl_models.errors import EdgeflError

if TYPE_CHECKING:
    from edgefl_models.package import ModelPackage

Indexes = NDArray[np.intp]
Batch = dict[str, NDArray[Any]]  # the first axis of each array counts rows

TOO_FEW_FOR_A_WINDOW = "too few rows for a window"
NO_TARGET = -100  # in a batch's "target": a position that the loss leaves out


@dataclass
class Examples:
    """A data set. `take` builds a batch, and may augment it if it is given a generator."""

    count: int
    take: Callable[[Indexes, np.random.Generator | None], Batch]
    skipped: dict[str, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.count

    def batches(self, size: int, limit: int | None = None) -> Iterator[Batch]:
        """In order. `limit` takes an evenly spread subset."""
        count = min(self.count, limit or self.count)
        for first in range(0, count, size):
            yield self.take(np.arange(first, min(first + size, count)) * self.count // count, None)


def load_examples(package: ModelPackage, path: Path, *, growing: bool = False) -> Examples:
    """Reads a file that has targets. A growing file may have no example yet."""
    table = package.task.read(path, growing=growing)
    examples = package.task.examples(table)
    causes = {**table.skipped, **examples.skipped}
    examples.skipped = {cause: count for cause, count in causes.items() if count}
    if not examples and not growing:
        left_out = "".join(f" Left out, {cause}: {n}." for cause, n in examples.skipped.items())
        raise EdgeflError(f"{path} has no usable example.{left_out} Check it against the job.")
    return examples
