import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from edgefl.codecs.kmeans import KMeansCodec
from edgefl_models.weights import add, norm, scale, shapes_of, subtract, zeros

TENSORS = arrays(
    np.float32,
    array_shapes(min_dims=0, max_dims=3, max_side=7),
    elements={"allow_nan": False, "allow_infinity": False},
)
UPDATES = st.dictionaries(st.text("abc.", min_size=1, max_size=3), TENSORS, min_size=1, max_size=4)


def normal(seed=0, **shapes):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def round_trip(update, keep, centroids):
    codec = KMeansCodec(shapes_of(update), keep, centroids)
    return codec.decode(codec.encode(update, b""))


@pytest.mark.parametrize("keep", [0.0005, 0.03, 0.5, 0.51, 0.999, 1.0])
@pytest.mark.parametrize("centroids", [2, 3, 4, 16, 256])
def test_the_largest_values_arrive_as_their_nearest_centroids(keep, centroids):
    update = normal(weight=(200, 100))
    sent, received = update["weight"], round_trip(update, keep, centroids)["weight"]
    kept = received != 0
    assert kept.sum() == round(keep * sent.size)
    assert np.abs(sent[kept]).min() >= np.abs(sent[~kept]).max(initial=0)
    table = np.unique(received[kept])
    assert len(table) <= centroids
    minimum = np.abs(sent[kept][:, None] - table).min(axis=1)
    rounding = np.abs(table).max() / 64  # centroids travel with 8 significant bits
    assert (np.abs(sent - received)[kept] <= minimum + rounding).all()


def test_each_tensor_has_centroids_of_its_own():
    update = {
        "large": np.array([[512, -256], [512, 512]], np.float32),
        "small": np.array([0.125, -0.5, 0, 0.125], np.float32),
    }
    np.testing.assert_equal(round_trip(update, 1.0, 2), update)


def test_an_update_of_zeros_comes_back_as_zeros():
    update = zeros({"weight": (30, 30), "bias": (30,)})
    np.testing.assert_equal(round_trip(update, 0.1, 2), update)


def test_positions_far_apart_survive():
    update = zeros({"weight": (300_000,)})
    update["weight"][[0, 255, 511, 768, 70_000, 299_999]] = [1, -2, 1, 1, -2, 1]
    np.testing.assert_equal(round_trip(update, 0.5, 2), update)


@pytest.mark.parametrize("keep", [0.01, 0.03, 0.2])
def test_a_payload_is_within_a_twentieth_of_its_entropy(keep):
    update = normal(weight=(1000, 500))
    bits = keep - keep * np.log2(keep) - (1 - keep) * np.log2(1 - keep)
    payload = KMeansCodec(shapes_of(update), keep, 2).encode(update, b"")
    assert len(payload) <= 1.05 * bits * 500_000 / 8


def test_with_a_residual_what_is_left_out_arrives_later():
    update = normal(weight=(50, 40), bias=(40,))
    received = residual = zeros(shapes_of(update))
    for _ in range(300):
        owed = add(update, residual)
        decoded = round_trip(owed, 0.1, 2)
        received, residual = add(received, decoded), subtract(owed, decoded)
    assert norm(subtract(scale(received, 1 / 300), update)) < 0.03 * norm(update)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(UPDATES, st.floats(1e-6, 1), st.integers(2, 256))
def test_the_residual_of_any_update_is_no_larger_than_the_update(update, keep, centroids):
    decoded = round_trip(update, keep, centroids)
    assert shapes_of(decoded) == shapes_of(update)
    for name, tensor in update.items():
        sent = tensor.astype(np.float64)
        assert np.square(sent - decoded[name]).sum() <= np.square(sent).sum() * (1 + 1e-9)
