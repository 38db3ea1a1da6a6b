import dataclasses
import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgefl.codecs import PayloadError, Trainables, basis, for_means, make_exchange, sum_checks
from edgefl.codecs.none import NoneCodec
from edgefl.codecs.projection import Sizes
from edgefl.codecs.rotation import rotate, rotate_back
from edgefl.job import Job
from edgefl.job.tables import ExchangeSettings
from edgefl.methods.federated import DeviceAhead
from edgefl.rounds.strategy import OptimizingGateway, Strategy
from edgefl_models.weights import add, norm, scale, subtract, weights_sha256, zeros

LARGE = {"table": (900, 48), "experts": (3, 32, 96), "narrow": (200, 2), "bias": (48,), "gain": ()}
SMALL = {"weight": (20, 16), "bias": (20,)}
REACH = 0.01
quick = settings(max_examples=25, deadline=None, derandomize=True)


def strategy_of(shapes, adapters=False, **exchange):
    job = Job(exchange=ExchangeSettings(codec="shared", **exchange))
    up, down, momentum = make_exchange(job, Trainables(shapes, adapters, reach=REACH))
    gateway = OptimizingGateway(down, momentum)
    return Strategy(shapes, lambda: zeros(shapes), up, down, gateway, DeviceAhead(up))


def noise(shapes, seed, size=REACH):
    random = np.random.default_rng(seed)
    return {
        name: np.array(size * random.normal(size=shape), "f4") for name, shape in shapes.items()
    }


def total_of(codec, updates, plan, weights, shared):
    sent = zip(updates, weights, strict=True)
    payloads = [codec.project(update, shared, plan, weight).payload for update, weight in sent]
    return sum(map(codec.ring(plan).unpack, payloads))


def summed(codec, updates, notes, weights=None, shared=None):
    weights, shared = weights or [1 / len(updates)] * len(updates), shared or {}
    plan = codec.plan_sum(shared, 1, notes, len(updates))
    return codec.open_sum(total_of(codec, updates, plan, weights, shared), shared, plan, weights)


def settled(codec, updates):
    notes = {}
    for _ in range(4):
        notes = summed(codec, updates, notes).notes
    return notes


def mean_of(updates, weights):
    pairs = list(zip(updates, weights, strict=True))
    return {name: sum(w * u[name] for u, w in pairs) / sum(weights) for name in updates[0]}


def error(found, wanted):
    return norm(subtract(found, wanted)) / norm(wanted)


@quick
@given(st.integers(1, 3000))
def test_rotation_keeps_lengths_and_can_be_undone(count):
    values = np.random.default_rng(count).normal(size=count).astype(np.float32)
    rotated = rotate(values, b"seed")
    assert np.linalg.norm(rotated) == pytest.approx(np.linalg.norm(values), rel=1e-4)
    assert np.allclose(rotate_back(rotated, count, b"seed"), values, atol=1e-4)


def test_rotation_spreads_a_single_value_and_a_constant():
    for values in (np.eye(1, 5000, dtype=np.float32)[0], np.ones(5000, np.float32)):
        rotated = rotate(values, b"seed")
        assert np.abs(rotated).max() < 5 * np.sqrt(np.square(rotated).mean())


@quick
@given(
    st.lists(st.lists(st.integers(1, 40), max_size=3).map(tuple), min_size=1, max_size=4),
    st.lists(st.floats(0.5, 1), min_size=1, max_size=4),
    st.sampled_from([None, 1, 3]),
)
def test_the_opened_sum_and_the_residuals_add_up_to_the_updates(listed, rows, kb_up):
    shapes = {f"tensor{index}": shape for index, shape in enumerate(listed)}
    codec, weights = strategy_of(shapes, kb_up=kb_up).up, [each / sum(rows) for each in rows]
    updates = [noise(shapes, seed) for seed in range(len(rows))]
    plan = codec.plan_sum({}, 1, {"deviation": REACH / 2}, len(rows))
    opened = codec.open_sum(total_of(codec, updates, plan, weights, {}), {}, plan, weights)
    left = [codec.project(u, {}, plan, w).residual for u, w in zip(updates, weights, strict=True)]
    assert error(add(opened.mean, mean_of(left, weights)), mean_of(updates, weights)) < 0.3


def test_masks_that_cancel_change_no_bit():
    codec, updates = strategy_of(LARGE).up, [noise(LARGE, seed) for seed in range(2)]
    plan = codec.plan_sum({}, 1, {}, 2)
    ring, weights = codec.ring(plan), [0.5, 0.5]
    first, second = (ring.unpack(codec.project(u, {}, plan, 0.5).payload) for u in updates)
    mask = np.random.default_rng(0).integers(2**32, size=ring.length, dtype=np.uint32)
    masked = ring.unpack(ring.pack(first + mask)) + ring.unpack(ring.pack(second - mask))
    means = [codec.open_sum(total, {}, plan, weights).mean for total in (first + second, masked)]
    assert means[0] and weights_sha256(means[0]) == weights_sha256(means[1])


@pytest.mark.parametrize("weight", [0.5, 1e-4])
def test_the_same_input_gives_the_same_bytes(weight):
    codec = strategy_of(LARGE).up
    plan = codec.plan_sum({}, 1, {}, 3)
    payloads = [codec.project(noise(LARGE, seed), {}, plan, weight).payload for seed in (0, 0, 1)]
    assert payloads[0] == payloads[1] != payloads[2]


def test_devices_count_by_their_weight_and_those_that_arrived_make_the_mean():
    codec, updates = strategy_of(SMALL).up, [noise(SMALL, seed) for seed in range(3)]
    weights = [0.45, 0.2, 0.001]
    assert error(summed(codec, updates, {}, weights).mean, mean_of(updates, weights)) < 0.05


def test_in_a_large_fleet_no_part_rounds_to_zero():
    shapes = {"bias": (512,)}
    codec, common = strategy_of(shapes, kb_up=0.65).up, noise(shapes, 0)
    updates = [add(common, noise(shapes, seed, REACH / 10)) for seed in range(1, 401)]
    assert error(summed(codec, updates, {}).mean, common) < 0.4


@quick
@given(st.floats(1, 100), st.integers(1, 5000), st.booleans())
def test_an_update_keeps_to_its_budget_in_any_fleet(kb_up, devices, adapters):
    codec = strategy_of(LARGE, adapters, kb_up=kb_up).up
    size = codec.ring(codec.plan_sum({}, 1, {}, devices)).size
    assert 0.7 * 1000 * kb_up < size <= 1000 * kb_up


def test_a_step_keeps_to_its_budget_and_a_region_has_an_ordinary_codec():
    strategy, mean = strategy_of(LARGE, kb_down=3), noise(LARGE, 0)
    assert len(strategy.gateway.step(dict(mean), {}, b"").payload) <= 3000
    strategy = strategy_of(LARGE)
    upward = for_means(strategy.up, strategy.down)
    assert error(upward.decode(upward.encode(mean, b"")), mean) < 0.4


def test_adapters_and_narrow_tensors_travel_whole():
    assert set(strategy_of(LARGE).up.sizes) <= {"table", "experts"}
    assert "table" in strategy_of(LARGE).up.sizes
    assert not strategy_of(LARGE, adapters=True).up.sizes


def test_the_basis_follows_the_steps_until_a_fleet_reaches_its_goal():
    strategy, random = strategy_of(LARGE, kb_up=6), np.random.default_rng(0)
    goal = noise(LARGE, 0, 0.02)
    goal["table"] = (0.02 * random.normal(size=(900, 6)) @ random.normal(size=(6, 48))).astype("f4")
    shared, memories, memory, notes = strategy.first_weights(), [{}, {}, {}], {}, {}
    for number in range(1, 13):
        plan, total = strategy.up.plan_sum(shared, number, notes, 3), 0
        for device, held in enumerate(memories):
            first = strategy.device.model(shared, held)
            trained = add(first, scale(subtract(goal, first), 0.2))
            payload, memories[device] = strategy.device.project(shared, held, trained, plan, 1 / 3)
            total += strategy.up.ring(plan).unpack(payload)
        mean, notes, fault = strategy.up.open_sum(total, shared, plan, [1 / 3] * 3)
        assert not fault
        step, memory = strategy.gateway.step(mean, memory, plan)
        shared = strategy.apply(shared, step)
    served = strategy.served(shared, {})
    assert served.keys() == LARGE.keys() != shared.keys() and strategy.fits(shared)
    assert error({"table": served["table"]}, {"table": goal["table"]}) < 0.35
    assert strategy.apply(shared, b"") is shared


def test_rows_that_move_alike_share_a_cluster():
    random, kinds = np.random.default_rng(0), np.arange(600) % 3
    gains = random.uniform(0.5, 1, (600, 1))
    gains[:3] = 2
    step = (gains * np.linalg.qr(random.normal(size=(16, 3)))[0].T[kinds]).astype("f4")
    sizes = Sizes(600, 16, 3, 1)
    projection = basis.projection_of("w", sizes, basis.refitted("w", sizes, {}, step, b""))
    assert error({"w": projection.matrix(projection.coefficients(step))}, {"w": step}) < 0.15


def test_new_directions_are_orthonormal_and_leave_those_that_were_just_sent():
    step, sizes = noise({"w": (300, 40)}, 0)["w"], Sizes(300, 40, 9, 6)
    first = basis.refitted("w", sizes, {}, step, b"")
    both = [first, basis.refitted("w", sizes, first, step, b"")]
    directions = np.vstack([basis.projection_of("w", sizes, each).directions for each in both])
    assert np.allclose(directions @ directions.T, np.eye(12), atol=0.01)


def test_the_basis_does_not_depend_on_the_order_of_a_sum():
    step, sizes = noise({"w": (300, 40)}, 0)["w"], Sizes(300, 40, 9, 6)
    order = np.random.default_rng(1).permutation(300)

    def shuffled(fitted):
        return {
            key: tensor[order] if tensor.ndim == 1 else tensor for key, tensor in fitted.items()
        }

    last = basis.refitted("w", sizes, {}, step[::-1], b"")
    plain = basis.refitted("w", sizes, last, step, b"")
    other = basis.refitted("w", sizes, shuffled(last), step[order], b"")
    assert weights_sha256(shuffled(plain)) == weights_sha256(other)


@pytest.mark.parametrize("size", [1e-6, 1e-4, 1.0, 100.0])
def test_the_range_finds_updates_of_any_size(size):
    codec, updates = strategy_of(SMALL).up, [noise(SMALL, seed, size) for seed in range(5)]
    opened = summed(codec, updates, settled(codec, updates))
    assert error(opened.mean, mean_of(updates, [1] * 5)) < 0.05


@pytest.mark.parametrize("factor", [-10, 1e6, 1e37])
def test_a_device_far_from_the_usual_norm_clips_itself(factor):
    codec, updates = strategy_of(SMALL).up, [noise(SMALL, seed) for seed in range(5)]
    notes, bad = settled(codec, updates), scale(updates[0], factor)
    opened = summed(codec, [bad, *updates[1:]], notes)
    assert error(opened.mean, scale(mean_of(updates[1:], [1] * 4), 0.8)) < 0.4
    assert opened.notes["usual"] < 2 * notes["usual"]
    assert norm(codec.project(bad, {}, codec.plan_sum({}, 1, notes, 5), 0.2).residual) < norm(
        updates[0]
    )


def test_a_sum_that_wraps_is_refused_and_the_next_range_holds_it():
    codec = strategy_of(LARGE, adapters=True).up
    notes, agreed = (
        settled(codec, [noise(LARGE, seed) for seed in range(16)]),
        [noise(LARGE, 0)] * 16,
    )
    opened = summed(codec, agreed, notes)
    assert (opened.fault, opened.mean) == (sum_checks.WRAPPED, {})
    assert not summed(codec, agreed, opened.notes).fault


@quick
@given(st.integers(0, 10**6), st.integers(1, 15))
def test_any_damaged_number_fails_the_checksum(place, change):
    codec = strategy_of(SMALL).up
    plan = codec.plan_sum({}, 1, {}, 1)
    total = total_of(codec, [noise(SMALL, 0)], plan, [1.0], {})
    total[place % len(total)] += change
    assert codec.open_sum(total, {}, plan, [1.0]).fault == sum_checks.DAMAGED


def test_a_sum_that_clipped_updates_cannot_give_is_refused():
    codec, updates = strategy_of(SMALL).up, [noise(SMALL, 0)]
    plan = codec.plan_sum({}, 1, settled(codec, updates), 1)
    total = total_of(codec, updates, plan, [1.0], {})
    assert codec.open_sum(total, {}, plan, [0.1]).fault == sum_checks.IMPOSSIBLE


def test_a_value_that_is_not_finite_is_refused():
    codec, update = strategy_of(SMALL).up, noise(SMALL, 0)
    update["bias"][3] = np.nan
    with pytest.raises(PayloadError, match="not a number"):
        codec.project(update, {}, codec.plan_sum({}, 1, {}, 3), 0.3)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(0, 255), st.booleans())
def test_a_damaged_plan_is_refused_or_gives_finite_values(place, byte, cut):
    codec = strategy_of(SMALL).up
    plan = bytearray(codec.plan_sum({}, 1, {}, 3))
    plan[place % len(plan)] = byte
    plan = bytes(plan[: place % len(plan)] if cut else plan)
    try:
        payload, residual = codec.project(noise(SMALL, 0), {}, plan, 0.3)
    except PayloadError:
        return
    assert not cut and len(payload) == codec.ring(plan).size and np.isfinite(norm(residual))


def test_devices_that_abstain_leave_the_usual_norm_as_it_is():
    strategy, updates = strategy_of(LARGE), [noise(LARGE, seed) for seed in range(5)]
    codec, shared, weights = strategy.up, zeros(LARGE), [0.2] * 5
    notes, residual = settled(codec, updates), noise(LARGE, 9, REACH / 100)
    plan = codec.plan_sum(shared, 1, notes, 5)
    unchanged = strategy.device.model(shared, residual)
    payload = strategy.device.project(shared, residual, unchanged, plan, 0.2).payload
    total = total_of(codec, updates[:2], plan, weights[:2], {})
    opened = codec.open_sum(total + 3 * codec.ring(plan).unpack(payload), shared, plan, weights)
    assert not opened.fault and opened.notes["usual"] > notes["usual"] / 2


def test_a_stored_jobs_steps_give_the_same_weights_in_every_version():
    """The basis lies under the weights' hash, so any change to its sizes or fit is a new format."""
    shapes = {"table": (3000, 96), "up": (384, 96), "head": (20, 96), "bias": (96,)}
    strategy = dataclasses.replace(strategy_of(shapes), down=NoneCodec(shapes))
    shared = strategy.first_weights()
    for seed in (b"1", b"2"):
        stream = np.frombuffer(hashlib.shake_128(seed).digest(3000 * 96), np.int8)
        step = {name: np.resize(stream, shape) / np.float32(4096) for name, shape in shapes.items()}
        shared = strategy.apply(shared, strategy.down.encode(step, b""))
    ring = strategy.up.ring(strategy.up.plan_sum(shared, 3, {"sums": 2}, 10))
    assert (weights_sha256(shared).hex()[:16], ring.size) == ("ead89a44bfdc4a7c", 21505)
