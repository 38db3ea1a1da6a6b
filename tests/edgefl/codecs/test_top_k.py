import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from edgefl.codecs.top_k import largest

TENSORS = st.lists(
    arrays(np.float32, st.integers(1, 40), elements=st.integers(-5, 5)), min_size=1, max_size=4
)


def assert_agrees_with_a_full_sort(tensors, count):
    joined = np.concatenate(tensors)
    ranked = np.argsort(-np.abs(joined), kind="stable")[:count]
    expected = np.sort(ranked[joined[ranked] != 0])
    positions, values = largest(tensors, count)
    np.testing.assert_array_equal(positions, expected)
    np.testing.assert_array_equal(values, joined[expected])


@settings(derandomize=True, deadline=None)
@given(TENSORS, st.integers(1, 100))
def test_ties_go_to_the_first_and_zeros_are_never_kept(tensors, count):
    assert_agrees_with_a_full_sort(tensors, count)


@pytest.mark.parametrize("count", [1, 15_000, 400_000])
def test_one_threshold_holds_for_a_model_large_enough_to_be_sampled(count):
    rng = np.random.default_rng(0)
    tensors = [
        rng.standard_normal(size, np.float32) * spread
        for size, spread in [(450_000, 1), (7, 100), (50_000, 2)]
    ]
    assert_agrees_with_a_full_sort(tensors, count)


def test_a_misleading_sample_does_not_change_the_result():
    tensor = np.random.default_rng(0).standard_normal(500_000, np.float32)
    tensor[::7] *= 1000
    assert_agrees_with_a_full_sort([tensor], 20_000)
