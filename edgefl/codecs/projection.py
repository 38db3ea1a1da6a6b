"""The linear function of a matrix that every device sends: its centroids, and a few directions."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgefl_models.weights import Shapes

MOST_CLUSTERS = 256  # k-means takes time by rows times clusters
MOST_OF_A_MATRIX = 0.7  # of its values; a matrix that would take more travels whole

Floats = NDArray[np.float32]


class Sizes(NamedTuple):
    """Of a projected matrix, which is turned so that it has no more columns than rows."""

    rows: int
    columns: int
    clusters: int
    directions: int

    @property
    def coefficients(self) -> int:
        return self.clusters * self.columns + self.directions * self.rows


class Projection(NamedTuple):
    """Two sets of orthonormal vectors: one for each cluster of rows, and the directions."""

    clusters: Floats  # (clusters, rows), with one entry for each row
    directions: Floats  # (directions, columns)

    def coefficients(self, matrix: Floats) -> Floats:
        """Each row's part along the directions, then the centroids of what those miss."""
        centroids = self.clusters @ matrix
        centroids -= centroids @ self.directions.T @ self.directions
        return np.concatenate([(self.directions @ matrix.T).ravel(), centroids.ravel()])

    def matrix(self, coefficients: Floats) -> Floats:
        directions, (clusters, rows) = self.directions, self.clusters.shape
        parts, centroids = np.split(coefficients, [len(directions) * rows])
        centroids = centroids.reshape(clusters, -1)
        centroids = centroids - centroids @ directions.T @ directions  # which is only rounding
        return parts.reshape(-1, rows).T @ directions + self.clusters.T @ centroids


def tall(tensor: NDArray) -> NDArray:
    """Its rows along the last axis, turned over if there are fewer rows than columns."""
    matrix = tensor.reshape(-1, tensor.shape[-1])
    return matrix if len(matrix) >= tensor.shape[-1] else matrix.T


def shaped(matrix: Floats, shape: tuple[int, ...]) -> Floats:
    """Undoes `tall`."""
    return (matrix if math.prod(shape[:-1]) >= shape[-1] else matrix.T).reshape(shape)


def counts_of(shapes: Shapes, sizes: dict[str, Sizes]) -> list[int]:
    """How many coefficients each tensor has, in the order of their names."""
    return [sizes[n].coefficients if n in sizes else math.prod(shapes[n]) for n in sorted(shapes)]


def sizes_within(shapes: Shapes, count: int) -> dict[str, Sizes]:
    """The matrices to project, so that the model has at most `count` coefficients if it can."""
    low, high = 0, 8 * max((min(_sides(shape)) for shape in shapes.values()), default=1)
    while low < high:
        middle = (low + high + 1) // 2
        if sum(counts_of(shapes, _sizes(shapes, middle / 4))) <= count:
            low = middle
        else:
            high = middle - 1
    return {} if sum(counts_of(shapes, {})) <= count else _sizes(shapes, low / 4)


def _sizes(shapes: Shapes, rank: float) -> dict[str, Sizes]:
    """`rank` is a square matrix's number of directions, and of clusters.

    A tall matrix, such as a vocabulary, pays for each direction by the row. So it gets fewer of
    them, and more clusters.
    """
    found = {}
    for name, shape in sorted(shapes.items()):
        rows, columns = sorted(_sides(shape), reverse=True)
        if not columns:
            continue
        # Roots have the same last digit on every CPU, which other powers need not.
        tallness = math.sqrt(rows / columns)
        directions = max(1, round(rank / math.sqrt(tallness)))
        clusters = min(max(1, round(rank * tallness)), MOST_CLUSTERS)
        sizes = Sizes(rows, columns, clusters, directions)
        if sizes.coefficients <= MOST_OF_A_MATRIX * rows * columns:
            found[name] = sizes
    return found


def _sides(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), math.prod(shape[-1:])
