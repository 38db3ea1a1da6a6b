"""K-means on the rows of a matrix."""

import warnings

import numpy as np
from numpy.typing import NDArray

MAX_ITERATIONS = 8


def cluster_rows(matrix: NDArray[np.float32], clusters: int, seed: int) -> NDArray[np.int32]:
    """Each row's cluster. With as many clusters as rows, row i is cluster i.

    The seed alone picks the rows that the clusters start from, so parties whose matrices are
    close number their clusters alike.
    """
    if clusters >= len(matrix):
        return np.arange(len(matrix), dtype=np.int32)

    # Imported late: it takes a second, and a device never needs it.
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import threadpool_limits

    first = np.random.default_rng(seed % 2**64).choice(len(matrix), clusters, replace=False)
    kmeans = KMeans(clusters, init=matrix[first], n_init=1, max_iter=MAX_ITERATIONS)
    # Threads would add their partial sums in the order in which they finish.
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # equal rows leave clusters empty
        return kmeans.fit(matrix).labels_.astype(np.int32)


def cluster_means(
    matrix: NDArray[np.float32], assignment: NDArray[np.integer], clusters: int
) -> NDArray[np.float32]:
    """The mean row of each cluster; zeros for an empty one."""
    sums = np.zeros((clusters, matrix.shape[1]))
    np.add.at(sums, assignment, matrix.astype(np.float64))
    members = np.bincount(assignment, minlength=clusters)
    return (sums / np.maximum(members, 1)[:, None]).astype(np.float32)
