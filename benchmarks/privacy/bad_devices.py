"""`intents-scratch` with two bad devices of ten under each rule, beside the eight good alone."""

import sys
import tempfile
from pathlib import Path

from msgspec import structs

from edgefl.bench.reference_jobs import Figures, reference_job
from edgefl.harness.brokers import installed
from edgefl.job import Job
from edgefl.simulation.preparation import Prepared, prepare
from edgefl.simulation.progress import Progress
from edgefl.simulation.runs import run_fleet
from edgefl.simulation.settings import ByzantineDevices, SimulateSettings
from edgefl_models.examples import load_examples
from edgefl_models.training.trainer import Trainer

BAD = ("simulate.bad.scaled=1", "simulate.bad.noise=1")
RULES = ("mean", "median", "trimmed-mean", "krum")
MAX_LOSS = 0.03


def measure_bad_devices(data_dir: Path | None) -> Figures:
    def scores(change: str, *, good_only: bool = False) -> Figures:
        found = _scores(reference_job("intents-scratch", data_dir, *BAD, change), good_only)
        print(f"{'good devices' if good_only else change}: {found}", file=sys.stderr, flush=True)
        return found

    good = scores("aggregate.rule=mean", good_only=True)
    rules = {rule: scores(f"aggregate.rule={rule}") for rule in RULES}
    best = max(rules, key=lambda rule: rules[rule]["validation_score"])
    difference = rules[best]["score"] - good["score"]
    return {
        "met": difference >= -MAX_LOSS,
        "best_rule": best,
        "score_difference": difference,
        "good_devices": good,
        "rules": rules,
        "unguarded_mean": scores("aggregate.norm_bound=0"),
    }


def _scores(job: Job, good_only: bool) -> Figures:
    broker = "mosquitto" if installed("mosquitto") else "embedded"
    progress = Progress(job.rounds, quiet=True)
    with tempfile.TemporaryDirectory(prefix="edgefl-bench-") as name:
        prepared = prepare(job, Path(name, "data"), progress.note)
        prepared = _without_bad_devices(prepared) if good_only else prepared
        run = run_fleet(prepared, broker, Path(name, "fleet"), progress)
        trainer = Trainer(run.package)
        files = {"score": prepared.test, "validation_score": prepared.validation or prepared.test}
        return {
            key: trainer.evaluate(run.models[0], load_examples(run.package, file)).value
            for key, file in files.items()
        }


def _without_bad_devices(prepared: Prepared) -> Prepared:
    job = prepared.job
    bad = SimulateSettings.of(job).bad.among([share.name for share in prepared.shares])
    shares = [share for share in prepared.shares if share.name not in bad]
    job = structs.replace(
        job,
        round=structs.replace(job.round, min_devices=len(shares)),
    ).with_table(
        structs.replace(SimulateSettings.of(job), devices=len(shares), bad=ByzantineDevices())
    )
    return prepared._replace(job=job, shares=shares)
