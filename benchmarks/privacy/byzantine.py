"""Byzantine-robust aggregation: two such devices of ten, beside the eight honest alone."""

from pathlib import Path

from msgspec.structs import replace

from benchmarks.learning import UNMASKED
from edgefl.bench import Figures
from edgefl.bench.measuring import logged
from edgefl.bench.reference_jobs import prepared_data, reference_job
from edgefl.harness.brokers import preferred_kind
from edgefl.job import Job
from edgefl.simulation.preparation import Prepared
from edgefl.simulation.progress import Progress
from edgefl.simulation.runs import run_fleet
from edgefl.simulation.settings import ByzantineDevices, SimulateSettings
from edgefl_models.package import load_examples
from edgefl_models.training.trainer import Trainer

BYZANTINE = ("simulate.bad.scaled=1", "simulate.bad.noise=1")
RULES = ("mean", "median", "trimmed-mean", "krum")
MAX_LOSS = 0.03
LEAST_MASKED_SCORE = 0.78


def measure_byzantine(data_dir: Path | None) -> Figures:
    """Under masks the two clip themselves, after they have spoiled their updates."""

    def scores(*changes: str, honest_only: bool = False) -> Figures:
        job = reference_job("intents-scratch", data_dir, *BYZANTINE, *changes)
        title = "honest devices" if honest_only else " ".join(changes) or "masked"
        return logged(title, _scores(job, honest_only))

    masked, good = scores(), scores(UNMASKED, honest_only=True)
    rules = {rule: scores(UNMASKED, f"aggregate.rule={rule}") for rule in RULES}
    best = max(rules, key=lambda rule: rules[rule]["validation_score"])
    difference = rules[best]["score"] - good["score"]
    return {
        "met": difference >= -MAX_LOSS and masked["score"] >= LEAST_MASKED_SCORE,
        "masked": masked,
        "best_rule": best,
        "score_difference": difference,
        "good_devices": good,
        "rules": rules,
        "unguarded_mean": scores(UNMASKED, "aggregate.norm_bound=0"),
    }


def _scores(job: Job, honest_only: bool) -> Figures:
    with prepared_data(job) as (prepared, folder):
        prepared = _honest_devices(prepared) if honest_only else prepared
        run = run_fleet(
            prepared, preferred_kind(), folder / "fleet", Progress(job.rounds, quiet=True)
        )
        trainer = Trainer(run.package)
        files = {"score": prepared.test, "validation_score": prepared.validation or prepared.test}
        return {
            key: trainer.evaluate(run.models[0], load_examples(run.package, file)).value
            for key, file in files.items()
        }


def _honest_devices(prepared: Prepared) -> Prepared:
    job, settings = prepared.job, SimulateSettings.of(prepared.job)
    byzantine = settings.bad.among([share.name for share in prepared.shares])
    shares = [share for share in prepared.shares if share.name not in byzantine]
    job = replace(job, round=replace(job.round, min_devices=len(shares)))
    settings = replace(settings, devices=len(shares), bad=ByzantineDevices())
    return prepared._replace(job=job.with_table(settings), shares=shares)
