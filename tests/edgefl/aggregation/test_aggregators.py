import dataclasses
import itertools
import tracemalloc
from random import Random

import numpy as np
import pytest
from scipy.stats import trim_mean

from edgefl.aggregation import kept_updates
from edgefl.aggregation.running_sum import RunningSum, mean_of
from edgefl.codecs import PayloadError
from edgefl.codecs.none import NoneCodec
from edgefl.codecs.sparse import every_value
from edgefl.harness.rehearsal.toy import STRATEGY
from edgefl.job import Job
from edgefl.job.tables import AggregateSettings
from edgefl.rounds.open_round import Opening
from edgefl.rounds.plain_round import PlainRound
from edgefl.rounds.roster import Remembered, Roster
from edgefl.wire.messages import Call, Update, Version

RULES = ["mean", "median", "trimmed-mean", "krum"]
BASE = Version(0, bytes(32))


def held(updates, *, order=None, notes=None, size=None, **settings):
    """A round that holds these updates, from devices named by their places."""
    codec = NoneCodec({"w": (size or len(updates[0]),)})
    strategy = dataclasses.replace(STRATEGY, shapes=codec.shapes, up=codec)
    roster = Roster({"0": Remembered(rows=10)}, 0, Random(0))
    job = Job(aggregate=AggregateSettings(**settings))
    round_ = PlainRound(Opening(job, strategy, Call(BASE, b""), notes or {}, roster, 0))
    for place, values in enumerate(updates) if order is None else ((n, updates[n]) for n in order):
        payload = codec.encode({"w": np.asarray(values, np.float32)}, b"")
        round_.hold(str(place), Update(b"id", BASE, 10, None, payload))
    return round_


def combined(updates, **settings):
    return held(updates, **settings).mean()["w"]


def honest(count, size=200):
    return list(np.random.default_rng(0).normal(0.1, 0.1, (count, size)).astype(np.float32))


def test_updates_within_the_bound_give_the_bits_of_the_plain_sum():
    updates = [u * size for u, size in zip(honest(5), (0.01, 0.5, 1, 2, 2.5), strict=True)]
    plain = RunningSum({"w": (200,)})
    for update in updates:
        plain.add(every_value({"w": update}), 0.25)
    assert combined(updates).tobytes() == mean_of([(plain, 1)])["w"].tobytes()


def test_large_update_shrinks_to_the_usual_norm_in_the_first_round():
    assert combined([[1, 0], [1, 0], [0, 90]]) == pytest.approx([2 / 3, 1 / 3])


def test_stated_bound_clips_each_update_and_zero_turns_it_off():
    updates = [[1, 0], [4, 0], [0, 90]]
    assert combined(updates, norm_bound=2) == pytest.approx([1, 2 / 3])
    assert combined(updates, norm_bound=0) == pytest.approx([5 / 3, 30])


def test_lone_update_is_judged_by_the_round_before_and_a_lasting_rise_gets_through():
    notes, steps = {}, []
    for value in (1, 50, 1, 20, 20, 20):
        round_ = held([[value]], notes=notes)
        steps.append(float(round_.mean()["w"][0]))
        notes = round_.notes()
    assert steps == pytest.approx([1, 1, 1, 1, 3, 20])


def test_mean_takes_no_more_memory_for_a_larger_fleet():
    def peak(count):
        tracemalloc.start()
        combined((np.full(20_000, 0.1 * 99 ** (n % 2)) for n in range(count)), size=20_000)
        limit = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return limit

    assert peak(200) < 1.2 * peak(4)


@pytest.mark.parametrize("rule", RULES)
def test_result_is_the_same_in_any_order_of_arrival(rule):
    first, second, third = honest(3)
    updates = [first, second, -first, 30 * third]
    orders = itertools.permutations(range(4))
    assert len({combined(updates, order=order, rule=rule).tobytes() for order in orders}) == 1


@pytest.mark.parametrize("count", [1, 2, 5, 10])
def test_on_whole_updates_median_and_trimmed_mean_are_the_textbook_rules(count, monkeypatch):
    monkeypatch.setattr(kept_updates, "VALUES_AT_ONCE", 70)
    updates = honest(count)
    assert combined(updates, rule="median") == pytest.approx(np.median(updates, 0), abs=1e-6)
    expected = trim_mean(updates, 0.2)
    assert combined(updates, rule="trimmed-mean") == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("rule", ["median", "trimmed-mean"])
def test_top_k_values_count_and_a_lone_large_one_is_held_down(rule, monkeypatch):
    monkeypatch.setattr(kept_updates, "VALUES_AT_ONCE", 10)
    updates = np.diag([1, 1, 1, 1, -500])
    assert combined(updates, rule=rule, norm_bound=0) == pytest.approx([0.2] * 4 + [-0.2])


def test_krum_leaves_out_reversed_updates_of_the_usual_size():
    updates = honest(10)
    updates[3], updates[6] = -updates[3], -updates[6]
    good = np.mean([u for place, u in enumerate(updates) if place not in (3, 6)], 0)
    assert combined(updates, rule="krum") == pytest.approx(good, abs=1e-6)


@pytest.mark.parametrize("rule", RULES)
def test_only_byzantine_devices_are_flagged(rule):
    updates = honest(6)
    clean, spoiled = held(updates, rule=rule), held([*updates, 10 * updates[0]], rule=rule)
    clean.mean(), spoiled.mean()
    assert (clean.outliers(), spoiled.outliers()) == (set(), {"6"})


@pytest.mark.parametrize("rule", RULES[1:])
def test_update_of_the_usual_size_that_opposes_the_rest_is_flagged(rule):
    updates = [update + 1 for update in honest(5)]
    round_ = held([*updates, -updates[0]], rule=rule)
    round_.mean()
    assert round_.outliers() == {"5"}


def test_stated_bound_flags_those_it_cuts_unless_it_cuts_most():
    assert held([[1], [1], [2]], norm_bound=1.5).outliers() == {"2"}
    assert held([[1], [1], [2]], norm_bound=0.5).outliers() == set()


@pytest.mark.parametrize("rule", RULES)
def test_refused_update_and_empty_ones_leave_a_sound_result(rule):
    round_ = held([[0, 0]] * 3, rule=rule)
    payload = NoneCodec({"w": (2,)}).encode({"w": np.full(2, 5000, np.float32)}, b"")
    with pytest.raises(PayloadError, match="changes a weight by more than"):
        round_.hold("huge", Update(b"id", BASE, 10, None, payload))
    assert (round_.mean()["w"].tolist(), round_.outliers()) == ([0, 0], set())
