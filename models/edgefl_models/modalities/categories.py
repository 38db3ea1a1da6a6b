"""Categories, such as a machine's type, as numbers that can stand beside readings."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgefl_models.data import TextColumn
from edgefl_models.data.names import meaning

CATEGORIES = "categories"  # a spec's feature, and in its input_metadata each column's list
MAX_LISTED = 64
HASH_BITS = 32
SPREAD = 0.5  # not the sample's, by which a rare category would outweigh every reading


class CategoryEncoding:
    """One column's categories: one-hot if they are listed, and else the bits of a hash.

    A category outside the list gets the centre, which tells the model nothing.
    """

    def __init__(self, listed: Sequence[str]) -> None:
        self._places = {meaning(category): place for place, category in enumerate(listed)}
        self.width = len(listed) or HASH_BITS
        self.centre = 1 / len(listed) if listed else 0.5

    def is_unseen(self, category: str) -> bool:
        return bool(self._places and category.strip()) and meaning(category) not in self._places

    def count_unseen(self, column: TextColumn) -> int:
        return int(np.array(list(map(self.is_unseen, column.values)), bool)[column.codes].sum())

    def encode(self, column: TextColumn, rows: NDArray[np.intp]) -> NDArray[np.float32]:
        """Of the shape (*rows.shape, width), and NaN for an empty cell."""
        codes, of_row = np.unique(column.codes[rows], return_inverse=True)
        vectors = np.array([self._vector(column.values[code]) for code in codes], np.float32)
        return vectors.reshape(-1, self.width)[of_row.reshape(rows.shape)]

    def _vector(self, category: str) -> NDArray[np.number]:
        if not category.strip():
            return np.full(self.width, np.nan)
        if not self._places:
            digest = hashlib.shake_128(meaning(category).encode()).digest(HASH_BITS // 8)
            return np.unpackbits(np.frombuffer(digest, np.uint8))
        if self.is_unseen(category):
            return np.full(self.width, self.centre)
        return np.eye(self.width)[self._places[meaning(category)]]


def listed_categories(column: TextColumn | None) -> list[str]:
    """A sample's categories, in one spelling each. None, where a list would be of no use."""
    found = {meaning(value): value for value in sorted(column.values if column else ()) if value}
    return sorted(found.values()) if 2 <= len(found) <= MAX_LISTED else []
