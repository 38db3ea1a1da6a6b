import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.cluster import KMeans

from edgefl.codecs.scalar_kmeans import fit_centroids, nearest

DRAWS = {
    "normal": lambda rng: rng.standard_normal(4000),
    "heavy tails": lambda rng: rng.standard_t(3, 4000),
    "one-sided": lambda rng: rng.exponential(size=4000),
    "top-k": lambda rng: (values := rng.laplace(size=80_000))[np.abs(values) > 3],
}
FLOATS = arrays(
    np.float32, st.integers(1, 60), elements={"allow_nan": False, "allow_infinity": False}
)


def squared_error(values, centroids):
    return np.square(values - centroids[nearest(values, centroids)], dtype=np.float64).sum()


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize(("clusters", "slack"), [(2, 1.0001), (3, 1.02), (4, 1.02), (16, 1.1)])
def test_error_is_close_to_the_best_of_ten_scikit_learn_runs(draw, clusters, slack):
    values = DRAWS[draw](np.random.default_rng(0)).astype(np.float32)
    reference = KMeans(clusters, n_init=10, random_state=0).fit(values[:, None].astype(float))
    assert squared_error(values, fit_centroids(values, clusters)) <= slack * reference.inertia_


def test_labels_are_those_that_scikit_learn_predicts():
    values = np.random.default_rng(0).standard_normal(2000, np.float32)
    centroids = fit_centroids(values, 4)
    reference = KMeans(4, init=centroids[:, None], n_init=1).fit(values[:, None])
    np.testing.assert_allclose(reference.cluster_centers_[:, 0], centroids, atol=1e-5)
    np.testing.assert_array_equal(nearest(values, centroids), reference.labels_)


def test_few_distinct_values_are_their_own_centroids():
    values = np.array([3, -1, 3, 0.5, -1, 3], np.float32)
    assert fit_centroids(values, 8).tolist() == [-1, 0.5, 3]


def test_small_values_keep_their_centroid_beside_a_huge_one():
    values = np.array([-1e30, 1, 1, 1], np.float32)
    np.testing.assert_array_equal(fit_centroids(values, 2), values[:2])


@settings(derandomize=True, deadline=None, max_examples=200)
@given(FLOATS, st.integers(2, 9))
def test_centroids_rise_within_the_range_of_any_values(values, limit):
    centroids = fit_centroids(values, limit)
    assert 1 <= len(centroids) <= limit
    assert (centroids[:-1] <= centroids[1:]).all()
    assert values.min() <= centroids[0] and centroids[-1] <= values.max()
