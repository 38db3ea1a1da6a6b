import numpy as np

from edgefl.methods.trustformer.row_clusters import cluster_means, cluster_rows


def test_rows_close_together_share_a_cluster():
    matrix = np.random.default_rng(0).standard_normal((20, 4), np.float32)
    matrix[10:] += 100
    assignment = cluster_rows(matrix, 2, seed=0)
    assert set(assignment[:10]) == {assignment[0]}
    assert set(assignment[10:]) == {1 - assignment[0]}


def test_an_empty_cluster_has_a_mean_of_zeros():
    matrix = np.array([[1, 2], [3, 4]], np.float32)
    assert cluster_means(matrix, np.array([1, 1]), 2).tolist() == [[0, 0], [2, 3]]
