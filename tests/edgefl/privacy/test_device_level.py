from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.privacy.differential import second_opinion
from deployment import UNMASKED
from edgefl.job.file import load_job
from edgefl.methods import method_of
from edgefl.privacy.fleet_budget import EPSILON, next_noise, why_fleet_is_too_small
from edgefl.rounds.noised_round import NoisedRound
from edgefl.rounds.open_round import Opening
from edgefl.rounds.roster import Roster
from edgefl.wire.messages import Call, Update, Version
from edgefl_models.settings import TrainSettings

SIZE = 40_000
SHAPES = {"w": (SIZE,)}


def job_with(*changes):
    settings = "privacy.unit=device privacy.clip=2 exchange.codec=none round.min_devices=4"
    return load_job(None, [UNMASKED, *settings.split(), "rounds=3", "privacy.epsilon=4", *changes])


def round_of(job, values, notes=None, done=0):
    strategy = method_of(job).strategy(
        SimpleNamespace(
            spec=SimpleNamespace(train=TrainSettings()),
            shapes=SHAPES,
            adapters=False,
            language=False,
        )
    )
    base = Version(done, bytes(32))
    roster = Roster({}, 0.0, Random(0))
    current = NoisedRound(Opening(job, strategy, Call(base, b""), notes or {}, roster, 0.0))
    for number, value in enumerate(values):
        payload = strategy.up.encode({"w": np.full(SIZE, value, np.float32)}, b"")
        current.hold(f"device-{number}", Update(b"id", base, 10**number, 1.0, payload))
    return current


def test_a_device_moves_the_sum_by_at_most_the_bound_whatever_its_rows():
    job = job_with("privacy.epsilon=1000", "rounds=1")
    # A norm of 2 is 0.01 in every value. The last device is far above it, and has most rows.
    current = round_of(job, [0.004, 0.004, -100])
    assert current.mean()["w"].mean() == pytest.approx((0.008 - 0.01) / 4, abs=4e-4)
    assert current.loss is None


def test_the_noise_has_the_charged_size_and_never_repeats():
    job = job_with()
    first, second = (round_of(job, [0, 0]).mean()["w"] for _ in range(2))
    assert first.std() == pytest.approx(next_noise(job, {}, 0) * 2 / 4, rel=0.03)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.04


def test_all_rounds_together_stay_within_epsilon_and_a_further_one_tells_nothing():
    job, notes, charges = job_with(), {}, []
    for done in range(3):
        charges.append({"noise": next_noise(job, notes, done), "rate": 1, "steps": 1})
        notes = round_of(job, [0.001], notes, done).notes()
    assert 3.9 < notes[EPSILON] <= 4 and 3 < second_opinion(charges, 1e-5) <= 4
    assert not round_of(job, [0.001], notes, 3).mean()["w"].any()


def test_only_a_small_fleet_is_warned():
    assert "A round of 4 devices is too small" in why_fleet_is_too_small(job_with(), SHAPES)
    assert not why_fleet_is_too_small(job_with("round.min_devices=2000"), SHAPES)
    assert not why_fleet_is_too_small(job_with("privacy.unit=record"), SHAPES)
