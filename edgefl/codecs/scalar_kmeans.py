"""K-means on single numbers: sorted once, every cluster is a slice and its sum a subtraction."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

MAX_ITERATIONS = 50


def fit_centroids(values: NDArray[np.float32], limit: int) -> NDArray[np.float32]:
    """At most `limit` rising centroids; fewer where the values take fewer distinct values."""
    if not len(values):
        return values
    ordered = np.sort(values).astype(np.float64)
    sums = np.concatenate([[0.0], np.cumsum(ordered)])
    edges = _split_greedily(ordered, sums, limit)
    for _ in range(MAX_ITERATIONS):
        means = np.diff(sums[edges]) / np.diff(edges)
        inner = np.searchsorted(ordered, (means[:-1] + means[1:]) / 2, side="right")
        moved = np.unique([0, *inner, len(ordered)])
        if np.array_equal(moved, edges):
            break
        edges = moved
    # Summed afresh: beside a huge value, the prefix sums lose the small ones.
    return (np.add.reduceat(ordered, edges[:-1]) / np.diff(edges)).astype(np.float32)


def nearest(values: NDArray[np.float32], centroids: NDArray[np.float32]) -> NDArray[np.uint8]:
    """The index of each value's nearest centroid."""
    labels = np.zeros(len(values), np.uint8)
    for low, high in pairwise(centroids.tolist()):
        labels += values > np.float32((low + high) / 2)
    return labels


def _split_greedily(
    ordered: NDArray[np.float64], sums: NDArray[np.float64], limit: int
) -> NDArray[np.int64]:
    """Cuts again and again where the error falls most. For two clusters that is the optimum."""

    def best_cut(start: int, end: int) -> tuple[float, int]:
        if ordered[start] == ordered[end - 1]:
            return -1.0, start
        size = end - start
        left = np.arange(1.0, size)
        excess = sums[start + 1 : end] - sums[start] - left * ((sums[end] - sums[start]) / size)
        gains = excess * excess / (left * (size - left))
        best = int(gains.argmax())
        return float(gains[best]) * size, start + 1 + best

    edges = [0, len(ordered)]
    cuts: dict[tuple[int, int], tuple[float, int]] = {}
    while len(edges) <= limit:
        cuts = {cell: cuts.get(cell) or best_cut(*cell) for cell in pairwise(edges)}
        gain, cut = max(cuts.values())
        if gain < 0:
            break
        edges = sorted([*edges, cut])
    return np.array(edges)
