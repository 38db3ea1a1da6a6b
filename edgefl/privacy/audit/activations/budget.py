"""Divides an audit's time among its trials."""

from edgefl.job import Job
from edgefl.privacy.audit.activations.findings import Effort
from edgefl.privacy.audit.activations.trial import Pace

CORES = 2  # more of them end the same work sooner
# Of a trial's time. The rest is for the defences' own work, and for loading.
TRAINING_SHARE, SCORING_SHARE, ATTACK_SHARE = 0.48, 0.1, 0.28
PASSES_A_TOKEN = 700  # forward passes of the head that all attacks take, a backward one as 1.5
CONFIRMING = 3  # times a trial's work
CONFIRMING_SLOTS = 4  # three such trials leave one of two cores idle for a while

FEWEST_STEPS = 16
SCORED_ROWS = 32, 2000
ATTACKED_TOKENS = 96, 600


def plan(job: Job, devices: int, pace: Pace, trials: int, minutes: float) -> tuple[Effort, Effort]:
    """For each trial, and to confirm one. Never more steps than the whole fleet would take."""
    seconds = minutes * 60 * CORES / (trials + CONFIRMING * CONFIRMING_SLOTS)
    whole_job = job.rounds * job.train.steps * devices

    def effort(times: int) -> Effort:
        def fit(share: float, each: float, fewest: int, most: int) -> int:
            return min(most, times * max(fewest, int(share * seconds / each)))

        (fewest_rows, most_rows), (fewest_tokens, most_tokens) = SCORED_ROWS, ATTACKED_TOKENS
        return Effort(
            fit(TRAINING_SHARE, pace.step, FEWEST_STEPS, whole_job),
            fit(SCORING_SHARE, 2 * pace.row, fewest_rows, times * most_rows),
            fit(ATTACK_SHARE, PASSES_A_TOKEN * pace.token, fewest_tokens, times * most_tokens),
        )

    return effort(1), effort(CONFIRMING)


def minutes_for(effort: Effort, pace: Pace, trials: int) -> float:
    """On two cores. A slow model's least trials may take longer than was asked."""
    attacks = effort.attacked * PASSES_A_TOKEN * pace.token
    seconds = effort.steps * pace.step + 2 * effort.scored_rows * pace.row + attacks
    return seconds * (trials + CONFIRMING * CONFIRMING_SLOTS) / CORES / 60
