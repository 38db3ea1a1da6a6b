"""Every gate over the same experts, trained from scratch on skewed labels.

The method's two halves run in this process, so that the devices train once for all four gates.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import get_args

from msgspec.structs import replace

from edgefl.bench.reference_jobs import Figures, reference_job
from edgefl.job import Job
from edgefl.methods import method_of
from edgefl.methods.one_shot.expert_set import EXPERT, as_tensors
from edgefl.methods.one_shot.settings import Gate, OneShotSettings
from edgefl.seeds import derive_seed
from edgefl.simulation.preparation import prepare
from edgefl.simulation.simulator import simulation_job
from edgefl_models.bundle import write_bundle
from edgefl_models.examples import load_examples
from edgefl_models.serving import Predictor

SEEDS = (0, 1, 2)
SKEWED = "method=one-shot", "simulate.partition=dirichlet:0.1"


def measure_digits() -> Figures:
    return _over_seeds(
        lambda seed: simulation_job(None, None, None, [*SKEWED, "simulate.devices=5", seed])
    )


def measure_activity(data_dir: Path | None) -> Figures:
    return _over_seeds(
        lambda seed: reference_job("activity", data_dir, *SKEWED, "simulate.devices=10", seed)
    )


def _over_seeds(job_with: Callable[[str], Job]) -> Figures:
    runs = []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory(prefix="edgefl-bench-") as folder:
            runs.append(gate_scores(job_with(f"seed={seed}"), Path(folder)))
        print(f"seed {seed}: {runs[-1]}", file=sys.stderr, flush=True)
    means = {gate: fmean(run[gate] for run in runs) for gate in runs[0]}
    met = means["generator"] > max(means["uniform"], means["average"])
    return {"met": met, "accuracy": means, "by_seed": runs}


def gate_scores(job: Job, folder: Path) -> dict[str, float]:
    """Each gate's test score on ONNX Runtime."""
    from edgefl.training.packages import build_job_package
    from edgefl_models.training.trainer import Trainer

    prepared = prepare(job, folder / "data", lambda note: None)
    package = build_job_package(folder / "kit", prepared.job, prepared.train)
    trainer, first, devices = Trainer(package), package.initial_weights(job.seed), {}
    for share in prepared.shares:
        examples, seed = load_examples(package, share.path), derive_seed(job.seed, share.name, 1)
        trained = trainer.train(first, examples, seed=seed, progress=0).weights
        devices[EXPERT + share.name] = trained, examples, seed
    scores = {}
    for gate in get_args(Gate):
        gated = job.with_table(replace(OneShotSettings.of(job), gate=gate))
        strategy = method_of(gated).strategy(package)
        uploads = {}
        for name, (trained, examples, seed) in devices.items():
            told = trained | strategy.summary(trainer, examples, seed)
            uploads[name] = strategy.device.update({}, {}, told, b"").payload
        shelf = strategy.apply({}, strategy.gateway.step(as_tensors(uploads), {}, b"").payload)
        (bundle := folder / gate).mkdir()
        write_bundle(package, strategy.served(shelf, {}), bundle)
        scores[gate] = Predictor(bundle, threads=1).score_file(prepared.test).value
    return scores
