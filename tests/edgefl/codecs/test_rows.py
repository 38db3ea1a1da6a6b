import numpy as np

from edgefl.codecs.row_clusters import cluster_means, cluster_rows
from edgefl.codecs.rows import RowsCodec
from edgefl_models.weights import add, norm, scale, subtract, zeros

SHAPES = {"weight": (40, 8), "experts": (2, 10, 6), "bias": (8,)}


def normal(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}


def round_trip(update, ratio=0.25, round_number=1):
    codec = RowsCodec(SHAPES, ratio, seed=0)
    return codec.decode(codec.encode(update, codec.plan(normal(0), round_number)))


def test_each_row_arrives_as_the_mean_of_its_cluster():
    update = normal(1)
    means, clusters = np.unique(round_trip(update)["weight"], axis=0, return_inverse=True)
    assert len(means) == 10
    for cluster, mean in enumerate(means):
        members = update["weight"][clusters.ravel() == cluster]
        np.testing.assert_allclose(mean, members.mean(axis=0), atol=1e-6)


def test_a_vector_travels_whole():
    np.testing.assert_array_equal(round_trip(normal(1))["bias"], normal(1)["bias"])


def test_ratio_one_loses_nothing():
    np.testing.assert_equal(round_trip(normal(1), ratio=1.0), normal(1))


def test_the_sum_of_decoded_updates_is_the_decoded_sum():
    apart = add(round_trip(normal(1)), round_trip(normal(2)))
    assert norm(subtract(apart, round_trip(add(normal(1), normal(2))))) < 1e-5


def test_changing_clusters_drain_the_residual():
    residual = normal(1)
    for round_number in range(1, 31):
        residual = subtract(residual, round_trip(residual, round_number=round_number))
    under_one_plan = subtract(normal(1), round_trip(normal(1)))
    assert norm(residual) < norm(under_one_plan) / 2


def test_weights_whose_rows_are_all_equal_still_give_a_plan():
    codec = RowsCodec(SHAPES, 0.25, seed=0)
    update = scale({name: np.ones(shape, np.float32) for name, shape in SHAPES.items()}, 3)
    np.testing.assert_equal(
        codec.decode(codec.encode(update, codec.plan(zeros(SHAPES), 1))), update
    )


def test_rows_close_together_share_a_cluster():
    matrix = np.random.default_rng(0).standard_normal((20, 4), np.float32)
    matrix[10:] += 100
    assignment = cluster_rows(matrix, 2, seed=0)
    assert set(assignment[:10]) == {assignment[0]}
    assert set(assignment[10:]) == {1 - assignment[0]}


def test_an_empty_cluster_has_a_mean_of_zeros():
    matrix = np.array([[1, 2], [3, 4]], np.float32)
    assert cluster_means(matrix, np.array([1, 1]), 2).tolist() == [[0, 0], [2, 3]]
