"""Divides an audit's time among its trials."""

from edgefl.audit.activations.findings import Effort
from edgefl.audit.activations.trial import Pace
from edgefl.job import Job

CORES = 2  # more of them end the same work sooner
# Of a trial's time. The rest is for the defences' own work, and for loading.
TRAINING_SHARE, SCORING_SHARE, ATTACK_SHARE = 0.48, 0.1, 0.28
PASSES_A_TOKEN = 700  # forward passes of the head that all attacks take, a backward one as 1.5
CONFIRMING = 3  # times a trial's work
CONFIRMING_SLOTS = 4  # three such trials leave one of two cores idle for a while

MIN_STEPS = 16
SCORED_ROWS = 32, 2000
ATTACKED_TOKENS = 96, 600


def plan(job: Job, devices: int, pace: Pace, trials: int, minutes: float) -> tuple[Effort, Effort]:
    """For each trial, and to confirm one. Never more steps than the whole fleet would take."""
    seconds = minutes * 60 * CORES / (trials + CONFIRMING * CONFIRMING_SLOTS)
    whole_job = job.rounds * job.train.steps * devices

    def effort(times: int) -> Effort:
        def fit(share: float, each: float, minimum: int, limit: int) -> int:
            return min(limit, times * max(minimum, int(share * seconds / each)))

        (min_rows, max_rows), (min_tokens, max_tokens) = SCORED_ROWS, ATTACKED_TOKENS
        return Effort(
            fit(TRAINING_SHARE, pace.step, MIN_STEPS, whole_job),
            fit(SCORING_SHARE, 2 * pace.row, min_rows, times * max_rows),
            fit(ATTACK_SHARE, PASSES_A_TOKEN * pace.token, min_tokens, times * max_tokens),
        )

    return effort(1), effort(CONFIRMING)


def minutes_for(effort: Effort, pace: Pace, trials: int) -> float:
    """On two cores. A slow model's least trials may take longer than was asked."""
    attacks = effort.attacked * PASSES_A_TOKEN * pace.token
    seconds = effort.steps * pace.step + 2 * effort.scored_rows * pace.row + attacks
    return seconds * (trials + CONFIRMING * CONFIRMING_SLOTS) / CORES / 60
