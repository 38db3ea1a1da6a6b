"""The work that the fleet benchmarks do. All that a job leaves out is the product's default."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from edgefl.bench import Figures
from edgefl.bench.measuring import logged, scratch_folder
from edgefl.bench.workloads import INTENTS, MINILM
from edgefl.harness.brokers import preferred_kind
from edgefl.harness.processes import wait_until
from edgefl.job import Job
from edgefl.simulation.fleet import Fleet
from edgefl.simulation.preparation import Prepared, prepare
from edgefl.simulation.progress import Progress
from edgefl.simulation.simulator import run_simulation, simulation_job
from edgefl_models.errors import EdgeflError
from edgefl_models.spec import WEIGHTS_FILE

UNMASKED = "privacy.secure_sum=false"
_MINILM = f"model.name={MINILM}"
_SCRATCH = "model.width=128 model.layers=2 model.heads=4"
_NON_IID = "train.steps=16 train.batch=32 simulate.devices=10 simulate.partition=dirichlet:0.3"

# A name, its dataset's folder, and its settings.
JOBS = {
    "intents-scratch": ("clinc150", f"rounds=30 {INTENTS} {_NON_IID} {_SCRATCH}"),
    "intents-minilm": ("clinc150", f"rounds=10 {INTENTS} {_NON_IID} {_MINILM}"),
    "intents-private": (
        "snips",
        f"rounds=10 {INTENTS} {_NON_IID} {_MINILM} "
        "privacy.unit=record privacy.epsilon=1 privacy.delta=1e-5",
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
    "slots": (
        "snips_slots",
        "rounds=15 data.task=tag data.inputs=tokens data.target=tags data.max_tokens=48 "
        f"{_MINILM} simulate.devices=10 simulate.partition=iid",
    ),
}
_FILES = {
    "train": ("train.csv", "train.jsonl", "input.txt"),
    "validation": ("val.csv", "val.jsonl"),
    "test": ("test.csv", "test.jsonl"),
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


def demo_job(*changes: str) -> Job:
    """Each of the changes may be several settings, with spaces between them."""
    return simulation_job(None, None, None, " ".join(changes).split())


@contextmanager
def prepared_data(job: Job) -> Iterator[tuple[Prepared, Path]]:
    """The job's data, partitioned among its devices, and a scratch folder."""
    with scratch_folder() as folder:
        yield prepare(job, folder / "data", lambda _: None), folder


def fleet_of(
    prepared: Prepared, folder: Path, url: str, routes: dict[str, str] | None = None
) -> Fleet:
    data = {share.name: share.path for share in prepared.shares}
    return Fleet(folder, prepared.job, url, data, sample=prepared.train, routes=routes)


def last_committed(fleet: Fleet) -> int:
    return max((number for number, record in fleet.records.items() if record["devices"]), default=0)


def follow(fleet: Fleet, until: Callable[[], object], every_s: float = 0.1) -> None:
    """Takes in the gateway's records until the condition holds."""

    def holds() -> object:
        fleet.poll(every_s)
        return until()

    assert fleet.gateway
    wait_until(holds, [fleet.gateway], every_s=0)


def reported(job: Job, out: Path | None = None) -> Figures:
    """Simulates a job, and returns its whole report."""
    with scratch_folder() as folder:
        progress = Progress(job.rounds, quiet=True)
        return run_simulation(job, preferred_kind(), out or folder, progress)


@contextmanager
def simulated(job: Job, title: str) -> Iterator[tuple[Figures, Path]]:
    """Yields a run's main figures and its bundle."""
    with scratch_folder() as out:
        report = reported(job, out)
        figures = {key: report[key] for key in _SHOWN if report[key] not in ([], {})}
        figures["weights_bytes"] = (out / "model" / WEIGHTS_FILE).stat().st_size
        yield logged(title, figures), out / "model"


def main_figures(job: Job, title: str) -> Figures:
    with simulated(job, title) as (figures, _):
        return figures


def figures_of(name: str, data_dir: Path | None, *changes: str) -> Figures:
    return main_figures(reference_job(name, data_dir, *changes), " ".join([name, *changes]))
