import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from edgefl.aggregation.running_sum import RunningSum, mean_of
from edgefl.codecs import PayloadError
from edgefl.codecs.sparse import decode_sparse, every_value
from edgefl.job.file import load_job
from edgefl.methods import make_strategy
from edgefl_models.weights import add, norm, subtract, weights_sha256, zeros

SHAPES = {"matrix": (12, 4), "bias": (4,)}
LARGE = {"matrix": (200, 100)}  # 1 KB is 0.4 bits a value


def drawn(seed, shapes=SHAPES):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def method_of(*settings, shapes=SHAPES, adapters=False):
    model = SimpleNamespace(shapes=shapes, adapters=adapters, language=False, initial_weights=drawn)
    return make_strategy(load_job(None, settings), model)


def test_the_mean_is_weighted_and_has_the_same_bits_in_any_order():
    updates = [(drawn(1), 1.0), (drawn(2), 0.25), (drawn(3), 0.5)]
    means = []
    for order in itertools.permutations(updates):
        total = RunningSum(SHAPES)
        for update, weight in order:
            total.add(every_value(update), weight)
        means.append(mean_of([(total, 1)]))
    assert len({weights_sha256(mean) for mean in means}) == 1
    expected = sum(update["matrix"] * weight for update, weight in updates) / 1.75
    np.testing.assert_allclose(means[0]["matrix"], expected, atol=1e-6)


@pytest.mark.parametrize("value", [3e38, -2000, np.nan])
def test_a_value_that_could_overflow_the_sum_is_refused_whole(value):
    total = RunningSum(SHAPES)
    total.add(every_value(drawn(1)), 1.0)
    before = weights_sha256(mean_of([(total, 1)]))
    with pytest.raises(PayloadError):
        total.add(every_value(drawn(2) | {"bias": np.full(4, value, np.float32)}), 1.0)
    assert weights_sha256(mean_of([(total, 1)])) == before


def test_thinned_updates_sum_to_the_bits_of_their_dense_forms_however_many_wait():
    codec = method_of("exchange.keep_up=0.1").up
    thinned, whole = RunningSum(SHAPES), RunningSum(SHAPES)
    for seed in range(9):
        payload = codec.encode(drawn(seed), b"")
        thinned.add(decode_sparse(codec, payload), 1 / (1 + seed), 0.7)
        whole.add(every_value(codec.decode(payload)), 1 / (1 + seed), 0.7)
        assert len({weights_sha256(mean_of([(total, 1)])) for total in (thinned, whole)}) == 1


@pytest.mark.parametrize("keep", [0.1, 1])
def test_a_thinned_step_gives_the_bits_of_its_dense_form_with_signed_zeros_too(keep):
    method, shared = method_of(f"exchange.keep_down={keep}"), drawn(1)
    shared["matrix"][::2] = -0.0
    step = method.down.encode(drawn(2), b"")
    expected = add(shared, method.down.decode(step))
    assert weights_sha256(method.apply(shared, step)) == weights_sha256(expected)


@pytest.mark.parametrize("setting", ["exchange.keep_up=0.1", "exchange.kb_up=1"])
def test_what_was_sent_and_the_residual_add_up_to_what_was_learned(setting):
    method = method_of(setting)
    shared, memory, sent, learned = drawn(9), {}, zeros(SHAPES), zeros(SHAPES)
    for seed in range(5):
        trained = add(method.device.model(shared, memory), drawn(seed))
        payload, memory = method.device.update(shared, memory, trained, b"")
        sent, learned = add(sent, method.up.decode(payload)), add(learned, drawn(seed))
    assert norm(memory) > 0.01
    assert norm(subtract(add(sent, memory), learned)) < 1e-5


def test_on_a_tight_budget_a_device_trains_from_half_its_residual_and_keeps_nine_tenths():
    method = method_of("exchange.kb_up=1", shapes=LARGE)
    shared, residual, learned = (drawn(seed, LARGE) for seed in range(3))
    first = method.device.model(shared, residual)
    np.testing.assert_allclose(first["matrix"], shared["matrix"] + residual["matrix"] / 2)
    payload, left = method.device.update(shared, residual, add(first, learned), b"")
    unsent = subtract(add(residual, learned), method.up.decode(payload))
    np.testing.assert_allclose(left["matrix"], 0.9 * unsent["matrix"], atol=1e-5)
    assert weights_sha256(method.served(shared, residual)) == weights_sha256(shared)


@pytest.mark.parametrize(("kb_up", "adapters"), [(1.3, False), (1, True)])
def test_a_wider_budget_or_adapters_train_from_the_shared_weights(kb_up, adapters):
    method = method_of(f"exchange.kb_up={kb_up}", shapes=LARGE, adapters=adapters)
    shared, residual = drawn(1, LARGE), drawn(2, LARGE)
    assert weights_sha256(method.device.model(shared, residual)) == weights_sha256(shared)


def test_a_late_update_returns_to_the_residual_without_making_it_grow():
    method = method_of("exchange.keep_up=0.1")
    payload, residual = method.device.update(zeros(SHAPES), {}, drawn(1), b"")
    back = method.device.take_back(residual, payload)
    assert norm(back) == pytest.approx(max(norm(residual), norm(method.up.decode(payload))))
    np.testing.assert_allclose(
        back["matrix"] / norm(back), drawn(1)["matrix"] / norm(drawn(1)), atol=1e-5
    )


def test_the_gateway_steps_with_nesterov_momentum():
    method, update = method_of("exchange.codec=none", "exchange.momentum=0.5"), drawn(1)
    first, memory = method.gateway.step(dict(update), {}, b"")
    second, _ = method.gateway.step(dict(update), memory, b"")
    for payload, factor in ((first, 1.5), (second, 1.75)):
        np.testing.assert_allclose(
            method.down.decode(payload)["bias"], factor * update["bias"], 1e-6
        )


def test_trustformer_moves_each_row_by_shared_minus_own_centroid():
    method, trained = method_of("exchange.codec=trustformer", "exchange.ratio=0.25"), drawn(5)
    assert method.shapes["matrix"] == (3, 4)
    payload, memory = method.device.update(method.first_weights(), {}, trained, b"")
    own = method.up.decode(payload)
    shift = np.arange(3, dtype=np.float32)[:, None]
    model = method.device.model(own | {"matrix": own["matrix"] + shift}, memory)
    clusters = np.rint((model["matrix"] - trained["matrix"])[:, 0]).astype(int)
    np.testing.assert_allclose(model["matrix"], trained["matrix"] + shift[clusters], atol=1e-5)
    for cluster in range(3):
        members = trained["matrix"][clusters == cluster]
        np.testing.assert_allclose(own["matrix"][cluster], members.mean(0), atol=1e-5)
