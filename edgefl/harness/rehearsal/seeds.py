"""Turns a seed into a rehearsal."""

from random import Random

from edgefl.harness.rehearsal.operations.play import OperatedPlay
from edgefl.harness.rehearsal.play import (
    FIRST_OPERATED_SEED,
    FIRST_SECURE_SEED,
    Play,
    RehearsalResult,
)
from edgefl.harness.rehearsal.promise import BrokenPromise, require
from edgefl.harness.rehearsal.schedule import (
    Schedule,
    Storm,
    draw_schedule,
    under_secure_aggregation,
)
from edgefl.harness.rehearsal.world import Trace


def rehearse(seed: int, trace: Trace | None = None) -> RehearsalResult:
    """Raises BrokenPromise. The same seed gives the same events, which `trace` is told."""
    random = Random(seed)
    schedule = draw_schedule(random)
    operated = seed >= FIRST_OPERATED_SEED
    if seed % 2 if operated else seed >= FIRST_SECURE_SEED:
        schedule = under_secure_aggregation(schedule, random)
    if trace:
        trace(f"{schedule.job.rounds} rounds, {schedule.job.round}")
        trace(f"{schedule.boards}\n{schedule.storm}")
    try:
        ending = (OperatedPlay if operated else Play)(schedule, random, trace).run()
        if schedule.is_repeatable and not operated:
            unbroken = Play(_unbroken(schedule), random, None).run()
            same = ending.weights_sha256 == unbroken.weights_sha256
            require(same, "the weights differ from an unbroken run's")
    except BrokenPromise as broken:
        raise BrokenPromise(
            f"Seed {seed}: {broken}. Replay it with `python -m edgefl.harness.rehearsal {seed}`."
        ) from broken
    return ending


def _unbroken(schedule: Schedule) -> Schedule:
    boards = [board._replace(joins_at=0.0, training_s=0.1) for board in schedule.boards]
    return Schedule(schedule.job, boards, Storm())
