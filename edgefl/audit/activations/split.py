"""Audits a split job: every defence in a short trial, then the best in a longer one."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from edgefl.audit.activations import verdict
from edgefl.audit.activations.findings import (
    BATCH_LABELS,
    MEASURES,
    NORM_SCORING,
    RELAXED,
    DefenceTrial,
    Effort,
    Setting,
    SplitFindings,
    results_of,
)
from edgefl.audit.activations.samples import ATTACKED_TOKENS
from edgefl.audit.activations.trial import Pace, TrialOrder, TrialRunner
from edgefl.audit.activations.workers import Workers
from edgefl.audit.findings import Gap
from edgefl.audit.rows import Rows
from edgefl.job import Job
from edgefl.methods.split.defences.catalogue import DEFENCES, NONE, check_fit, misfit
from edgefl.methods.split.settings import SplitSettings
from edgefl.simulation.progress import Progress
from edgefl.training.packages import build_job_package
from edgefl_models.errors import EdgeflError
from edgefl_models.modalities import modality_of

CORES = 2  # more of them end the same work sooner
# Of a trial's time. The rest is for the defences' own work, and for loading.
TRAINING_SHARE, SCORING_SHARE, ATTACK_SHARE = 0.48, 0.1, 0.28
PASSES_A_TOKEN = 700  # forward passes of the head that all attacks take, a backward one as 1.5
CONFIRMING = 3  # times a trial's work
CONFIRMING_SLOTS = 4  # three such trials leave one of two cores idle for a while

MIN_STEPS = 16
SCORED_ROWS = 32, 2000

WHY_NOT = {
    RELAXED: "It chooses among tokens, and the inputs are numbers.",
    BATCH_LABELS: "It knows classes, numbers and tokens as targets, and no spans.",
    NORM_SCORING: "It needs the gradients of a head-body-tail classifier, on mixed batches.",
}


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


class SplitAudit:
    """The audit of a split job: plans the trials, runs them, and ranks the defences."""

    def __init__(self, job: Job, rows: Rows, folder: Path, progress: Progress) -> None:
        self._job, self._rows, self._progress = job, rows, progress
        self._started, self._gaps = time.monotonic(), list[Gap]()
        package = build_job_package(folder / "package", job, rows.sample)
        self._runner = TrialRunner(job, package.folder, rows)
        self._placement = self._runner.placement
        self._split = SplitSettings.of(job)
        check_fit(self._split.defence, self._placement)

    def run(self, minutes: float, defences: Sequence[str]) -> SplitFindings:
        job, settings = self._job, [*dict.fromkeys(self._settings(defences or [*DEFENCES]))]
        with Workers(self._runner, job, self._rows) as workers:
            pace, self._kind = workers.pace()
            effort, longer = plan(job, len(self._rows.shares), pace, len(settings), minutes)
            self._note_limits(effort, longer)
            if (needed := minutes_for(effort, pace, len(settings))) > max(1, minutes):
                self._progress.say(
                    f"Even the shortest trials take about {needed:.0f} minutes on two cores. "
                    "--defence NAME tries fewer."
                )
            ranking = self._try(workers, settings, effort, confirming=False)
            best, halving = ranking[0].setting, verdict.cheapest_halving(ranking)
            chosen = [Setting(), best, *([halving.setting] if halving else [])]
            confirmed = self._try(workers, [*dict.fromkeys(chosen)], longer, confirming=True)
        taken, bargain = ranking[0].leak.measures, verdict.cheapest_halving(confirmed)
        self._gaps += [Gap(name, NONE, WHY_NOT[name]) for name in MEASURES if name not in taken]
        spec = self._placement.package.spec
        unit = "the tokens" if modality_of(spec).reads_tokens else "the inputs' variance"
        return SplitFindings(
            method=job.method,
            model=job.model.name,
            task=spec.task,
            metric=self._kind.metric,
            results=[r for t in ranking for r in results_of(t.leak, t.setting, t.score)],
            not_measured=self._gaps,
            notes=self._progress.notes,
            cut=f"{self._split.shape}, cut after {self._split.head_layers} of "
            f"{self._placement.depth} layers",
            effort=effort,
            ranking=ranking,
            confirming_effort=longer,
            confirmed=confirmed,
            halving=bargain.setting if bargain and bargain.cost <= verdict.SMALL_COST else None,
            verdict=[
                *verdict.conclusions(best, confirmed, unit),
                *self._on_targets(confirmed, best),
            ],
            job_lines=verdict.job_lines(verdict.recommended(best, confirmed)),
        )

    def _note_limits(self, effort: Effort, longer: Effort) -> None:
        self._progress.note(
            f"Each trial takes {effort.steps:,} steps on one device that has four fifths of the "
            f"training rows, and {longer.steps:,} to be confirmed. So scores differ from "
            "`simulate`. --minutes buys more steps."
        )
        self._progress.note(
            "No defence covers a device's update, from which trained embeddings give tokens away. "
            'An audit with method "federated" measures that.'
        )

    def _settings(self, defences: Sequence[str]) -> Iterator[Setting]:
        yield Setting()
        if (own := self._split.defence) != NONE:
            yield Setting(own, self._split.strength or DEFENCES[own].default)
        for name in defences:
            if reason := misfit(name, self._placement):
                self._gaps.append(Gap(None, name, reason))
            else:
                yield from (Setting(name, strength) for strength in DEFENCES[name].strengths)

    def _try(
        self, workers: Workers, settings: Sequence[Setting], effort: Effort, *, confirming: bool
    ) -> list[DefenceTrial]:
        stage, trials = "confirming" if confirming else "trial", []
        self._progress.say(f"{stage} 0/{len(settings)}: {effort.steps:,} steps each")
        orders = [TrialOrder(setting, effort, confirming) for setting in settings]
        for done, (order, trial) in enumerate(workers.run(orders), 1):
            if isinstance(trial, DefenceTrial):
                trials.append(trial)
                found = f"{self._kind.metric} {trial.score:.3f}, recovery {trial.leak.recovery:.2f}"
            elif order.setting.defence == NONE:
                raise EdgeflError(trial)
            else:
                found = f"At strength {order.setting.strength:g}: {trial}"
                self._gaps.append(Gap(None, order.setting.defence, found))
            minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
            self._progress.say(
                f"{stage} {done}/{len(orders)} at {minutes}:{seconds:02}, {order.setting}: {found}"
            )
        return verdict.ranked(trials, self._kind)

    def _on_targets(self, confirmed: Sequence[DefenceTrial], best: Setting) -> Iterator[str]:
        """As DCS weighs only the inputs."""
        language = self._placement.package.language
        targets = "The targets, which are the text itself," if language else "The targets"
        trial = next((each for each in confirmed if each.setting == best), confirmed[0])
        if self._placement.remote == "tail":
            yield f'{targets} go to the gateway as they are. Only "head-body-tail" keeps them.'
        elif (found := trial.leak.measures.get(BATCH_LABELS)) is not None:
            yield f"{targets} show in the gradients: {found:.0%} recovered under {trial.setting}."
