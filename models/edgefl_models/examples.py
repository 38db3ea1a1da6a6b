"""A file's rows in the form that a job's model takes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indexes = NDArray[np.intp]
Batch = dict[str, NDArray[Any]]  # the first axis of each array counts rows

TOO_FEW_FOR_A_WINDOW = "too few rows for a window"
FAR_OUT = "number far from all others"
UNSEEN_CATEGORY = "unseen category"
NO_TARGET = -100  # in a batch's "target": a position that the loss leaves out


@dataclass
class Examples:
    """A data set. `take` builds a batch, and may augment it if it is given a generator."""

    count: int
    take: Callable[[Indexes, np.random.Generator | None], Batch]
    skipped: dict[str, int] = field(default_factory=dict)
    irregular: dict[str, int] = field(default_factory=dict)  # see Modality.irregular

    def __len__(self) -> int:
        return self.count

    def batches(self, size: int, limit: int | None = None) -> Iterator[Batch]:
        """In order. `limit` takes a `subset`."""
        chosen = subset(self, limit)
        for first in range(0, len(chosen), size):
            yield chosen.take(np.arange(first, min(first + size, len(chosen))), None)


def subset(examples: Examples, most: int | None) -> Examples:
    """Random, as every n-th example of a file with a pattern would all be alike."""
    if not most or most >= len(examples):
        return examples
    chosen = np.sort(np.random.default_rng(0).choice(len(examples), most, replace=False))
    return reordered(examples, chosen)


def reordered(examples: Examples, chosen: Indexes) -> Examples:
    """Those at these indexes."""
    return Examples(len(chosen), lambda indexes, random: examples.take(chosen[indexes], random))
