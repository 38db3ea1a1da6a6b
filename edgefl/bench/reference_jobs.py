"""The work that the fleet benchmarks do. All that a job leaves out is the product's default."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from edgefl.harness.brokers import installed
from edgefl.job import Job
from edgefl.simulation.progress import Progress
from edgefl.simulation.simulator import run_simulation, simulation_job
from edgefl_models.errors import EdgeflError

Figures = dict[str, Any]

_MINILM = "model.name=hf:sentence-transformers/all-MiniLM-L6-v2"
_SCRATCH = "model.width=128 model.layers=2 model.heads=4"
_INTENTS = (
    "data.task=classify data.inputs=text data.target=label data.max_tokens=32 "
    "train.steps=16 train.batch=32 simulate.devices=10 simulate.partition=dirichlet:0.3"
)

# A name, its dataset's folder, and its settings.
JOBS = {
    "intents-scratch": ("clinc150", f"rounds=30 {_INTENTS} {_SCRATCH}"),
    "intents-minilm": ("clinc150", f"rounds=10 {_INTENTS} {_MINILM}"),
    "intents-private": (
        "snips",
        f"rounds=10 {_INTENTS} {_MINILM} privacy.unit=record privacy.epsilon=1 privacy.delta=1e-5",
    ),
    "activity": (
        "motionsense",
        "rounds=60 data.task=classify data.target=label data.window=128 data.group=recording "
        "data.inputs=['acc_x','acc_y','acc_z','gyro_x','gyro_y','gyro_z'] "
        "model.width=64 model.layers=2 model.heads=4 train.steps=6 train.batch=32 "
        "simulate.devices=24 simulate.partition=column:subject",
    ),
    "translate": (
        "tatoeba_ru_en",
        "rounds=20 data.task=seq2seq data.inputs=source data.target=target data.max_tokens=32 "
        f"{_SCRATCH} train.steps=64 train.batch=32 simulate.devices=3",
    ),
    "shakespeare-moe": (
        "tinyshakespeare",
        f"rounds=20 data.task=causal-lm data.max_tokens=64 model.name=moe {_SCRATCH} "
        "model.experts=16 model.top_k=2 train.steps=16 train.batch=16 simulate.devices=4",
    ),
    "sick": (
        "sick",
        "rounds=8 data.task=classify data.inputs=['text','text_pair'] data.target=label "
        f"data.max_tokens=64 {_MINILM} train.steps=16 train.batch=16 simulate.devices=4 "
        "simulate.partition=dirichlet:0.5",
    ),
    "xquad": (
        "xquad_en",
        "rounds=6 data.task=span-qa data.inputs=['question','context'] data.target=answer "
        f"data.max_tokens=192 {_MINILM} train.steps=8 train.batch=8 simulate.devices=4",
    ),
}
_FILES = {
    "train": ("train.csv", "input.txt"),
    "validation": ("val.csv",),
    "test": ("test.csv",),
}
_SHOWN = (
    *("metric", "score", "onnx_score", "other_scores", "trainable_parameters", "float32_bytes"),
    *("up_bytes", "down_bytes", "setup_bytes", "bundle_bytes", "expert_shares", "seconds"),
    "device_scores",
)


def reference_job(name: str, data_dir: Path | None, *changes: str) -> Job:
    dataset, settings = JOBS[name]
    files = {
        key: data_dir / dataset / file
        for key, candidates in _FILES.items()
        for file in candidates
        if data_dir and (data_dir / dataset / file).exists()
    }
    if "train" not in files:
        raise EdgeflError(
            f"This benchmark needs --data-dir with a folder {dataset}. See docs/figures.md."
        )
    paths = [f"data.{key}={path}" for key, path in files.items()]
    return simulation_job(None, None, None, [*settings.split(), *paths, *changes])


def reported(job: Job, out: Path) -> Figures:
    """Runs a job on Mosquitto, where installed."""
    broker = "mosquitto" if installed("mosquitto") else "embedded"
    return run_simulation(job, broker, out, Progress(job.rounds, quiet=True))


@contextmanager
def simulated(job: Job, title: str) -> Iterator[tuple[Figures, Path]]:
    """Yields a run's main figures and its bundle."""
    with tempfile.TemporaryDirectory(prefix="edgefl-bench-") as out:
        report = reported(job, Path(out))
        figures = {key: report[key] for key in _SHOWN if report[key] not in ([], {})}
        figures["weights_bytes"] = Path(out, "model", "weights.bin").stat().st_size
        print(f"{title}: {figures}", file=sys.stderr, flush=True)
        yield figures, Path(out, "model")


def figures_of(name: str, data_dir: Path | None, *changes: str) -> Figures:
    with simulated(reference_job(name, data_dir, *changes), " ".join([name, *changes])) as run:
        return run[0]
