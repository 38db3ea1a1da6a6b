import numpy as np
import pytest

from edgefl.codecs import PayloadError
from edgefl.codecs.base import FULL_LEVELS
from edgefl.codecs.grid import GridCodec
from edgefl.codecs.rotating_subset import RotatingSubset
from edgefl.codecs.rows import RowsCodec

SHAPES = {"weight": (16, 4), "bias": (4,)}


def update(seed):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}


@pytest.mark.parametrize("rows", [None, RowsCodec(SHAPES, 0.25, 0)])
def test_under_one_plan_the_numbers_add_up_as_the_updates_do(rows):
    codec = GridCodec(SHAPES, rows)
    plan = codec.with_spacings(codec.plan(update(0), 1), [0.05, 0.03])
    payloads = [codec.encode(update(seed), plan) for seed in range(1, 4)]
    total = sum(codec.numbers(payload)[1].astype(np.float32) for payload in payloads)
    summed = codec.update(codec.values(total, plan), plan)
    for name in SHAPES:
        expected = sum(codec.decode(payload)[name] for payload in payloads)
        np.testing.assert_allclose(summed[name], expected, atol=1e-5, equal_nan=False)
        assert expected.any()


def test_values_past_the_grid_stop_at_its_edge():
    codec = GridCodec(SHAPES)
    plan = codec.with_spacings(codec.plan({}, 1), [1e-6, 1e-6])
    _, numbers = codec.numbers(codec.encode(update(1), plan))
    assert set(numbers.tolist()) == {-FULL_LEVELS, FULL_LEVELS}
    with pytest.raises(PayloadError, match="spacing"):
        codec.encode(update(1), codec.with_spacings(plan, [-1, 1]))


def test_in_three_turns_each_value_is_left_out_once():
    codec, values = GridCodec(SHAPES, RotatingSubset(SHAPES, 3)), update(1)
    rounds = [codec.decode(codec.encode(values, codec.plan({}, number))) for number in range(3)]
    for name, tensor in values.items():
        np.testing.assert_allclose(sum(each[name] for each in rounds), 2 * tensor, atol=0.03)
    with pytest.raises(PayloadError, match="no turn"):
        codec.encode(values, codec.plan({}, 1)[:-1] + b"\x03")
