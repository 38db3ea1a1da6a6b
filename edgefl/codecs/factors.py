"""A matrix's leading directions, as pairs of vectors of small whole numbers."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgefl.codecs.top_k import SMALLEST

# MAX_RANK * MAX_GAIN * MAX_LEVEL**2 is below 2**24. So a product is exact in float32, and has
# the same bits whatever order a CPU adds in.
MAX_RANK, MAX_GAIN, MAX_LEVEL = 64, 255, 31
ROUNDS_UP_FROM = 0.67  # above a half, as a zero takes far fewer bits than a one
FAINTEST = 0.55  # in spacings: a direction with a lower root mean square does not repay its bits
RIDGE = 0.02

Floats = NDArray[np.float32]
Levels = NDArray[np.int8]


class Factors(NamedTuple):
    """A low-rank approximation.

    Of a matrix with at least as many rows as columns. `rows` marks those that `left` covers.
    """

    scale: np.float32
    gains: NDArray[np.uint8]  # (rank,)
    rows: NDArray[np.bool_]
    left: Levels  # (rank, marked rows)
    right: Levels  # (rank, columns)

    def product(self) -> Floats:
        whole = np.zeros((len(self.rows), self.right.shape[1]), np.float32)
        whole[self.rows] = self.left.T.astype(np.float32) @ (
            self.right * self.gains[:, None].astype(np.float32)
        )
        whole *= self.scale
        whole += np.float32(0)  # the sign of a zero could still depend on the order
        return whole


class Directions:
    """The singular vectors of a matrix with at least as many rows as columns, and not all zero."""

    def __init__(self, matrix: Floats) -> None:
        self._rows: NDArray[np.bool_] = np.asarray(matrix.any(axis=1))
        self._unit = float(np.abs(matrix).max())  # so that no square overflows or vanishes
        self._matrix = matrix[self._rows] / np.float32(self._unit)
        squares, vectors = np.linalg.eigh(self._matrix.T @ self._matrix)
        self._vectors = vectors.T[::-1][:MAX_RANK]
        self._sizes = np.sqrt(squares[::-1][:MAX_RANK].clip(0), dtype=np.float64) * self._unit
        rows = np.einsum("ij,ij->i", self._matrix, self._matrix).astype(np.float64)
        self._energy = float(rows.sum()) * self._unit**2
        # Of a vocabulary's rows, a few hold most of the change, and the others cost little.
        self._lengths = math.sqrt(rows.sum() ** 2 / (rows @ rows) * len(rows)), matrix.shape[1]

    def forecast(self, spacing: float) -> tuple[float, float]:
        """About how many bits `factors` would take, and what share of the energy they leave."""
        sizes = self._worth_sending(spacing)
        bits = sum(n / 2 * np.log2(1 + 8 * (sizes / spacing) ** 2 / n).sum() for n in self._lengths)
        return float(bits), max(0.0, 1 - float(sizes @ sizes) / self._energy)

    def factors(self, spacing: float) -> Factors | None:
        """Rounded so that each number's step moves the matrix by about `spacing`."""
        sizes = self._worth_sending(spacing)
        vectors = self._vectors[: len(sizes)]
        reach = np.minimum(sizes / spacing, MAX_LEVEL / np.abs(vectors).max(axis=1))
        right = _rounded(vectors * reach[:, None])
        right = right[right.any(axis=1)]
        if not len(right):
            return None
        # Fitted to the rounded vectors, so that `left` makes up for some of their error.
        lengths = np.linalg.norm(right.astype(np.float32), axis=1)
        basis = right / lengths[:, None]
        overlap = basis @ basis.T
        inverse = np.linalg.inv(overlap + RIDGE * np.eye(len(right), dtype=np.float32))
        exact = ((1 + RIDGE) * inverse @ basis / lengths[:, None]) @ self._matrix.T
        steps = np.maximum(spacing / self._unit / lengths, np.abs(exact).max(axis=1) / MAX_LEVEL)
        scale = steps.max() / MAX_GAIN
        gains = np.rint(steps / scale).clip(1, MAX_GAIN)
        left = _rounded(exact / (gains * scale)[:, None])
        used, rows = left.any(axis=0), self._rows.copy()
        rows[rows] = used
        scale = np.float32(float(scale) * self._unit)
        if not used.any() or scale < SMALLEST:
            return None
        return Factors(scale, gains.astype(np.uint8), rows, left[:, used], right)

    def _worth_sending(self, spacing: float) -> NDArray[np.float64]:
        return self._sizes[self._sizes > FAINTEST * spacing * math.sqrt(sum(self._lengths))]


def _rounded(values: NDArray[np.floating]) -> Levels:
    sizes = np.minimum(np.abs(values) + (1 - ROUNDS_UP_FROM), MAX_LEVEL)
    return np.copysign(sizes, values).astype(np.int8)
