"""What split learning achieves: with each kind of traffic, and in pre-training as FedBERT does."""

import csv
import random
import shutil
from pathlib import Path

from edgefl.bench import Figures
from edgefl.bench.measuring import scratch_folder
from edgefl.bench.reference_jobs import figures_of, main_figures, simulated
from edgefl.bench.workloads import write_csv
from edgefl.job.file import load_job
from edgefl_models.errors import EdgeflError

MIN_ACCURACY = 0.92
MIN_SAVING = 3.5
MAX_LOST = 0.01

AIM = 1.10
VALIDATION_ROWS = 2000
MODEL = "model.width=128 model.layers=2 model.heads=4 data.max_tokens=48 simulate.devices=4"
PRETRAINING = "data.task=masked-lm data.inputs=text rounds=20 train.steps=32"
# A device holds only the embedding and the output layer, as in FedBERT.
SPLIT = "method=split split.head_layers=0"
WAYS = {
    "central": "method=central",
    "parallel": f"{SPLIT} split.schedule=parallel",
    "sequential": f"{SPLIT} split.schedule=sequential",
}
FINE_TUNING = "method=central data.task=classify data.target=label rounds=10"
TASKS = {"clinc150": ["text"], "snips": ["text"], "sick": ["text", "text_pair"]}


def measure_traffic(data_dir: Path | None) -> Figures:
    exact, rounded = (_run(data_dir, traffic) for traffic in ("float32", "8-bit"))
    saving, lost = _bytes(exact) / _bytes(rounded), exact["score"] - rounded["score"]
    accurate = min(exact["score"], rounded["score"]) >= MIN_ACCURACY
    met = accurate and saving >= MIN_SAVING and lost <= MAX_LOST
    return {"met": met, "saving": saving, "lost": lost, "float32": exact, "8-bit": rounded}


def measure_codes(data_dir: Path | None) -> Figures:
    run = _run(data_dir, "kmeans")
    return {"met": run["score"] >= MIN_ACCURACY, **run}


def _run(data_dir: Path | None, traffic: str) -> Figures:
    return figures_of("intents-minilm", data_dir, "method=split", f"split.traffic={traffic}")


def _bytes(run: Figures) -> float:
    return run["up_bytes"] + run["down_bytes"]


def measure_pretraining(data_dir: Path | None) -> Figures:
    if data_dir is None or not all((data_dir / task / "test.csv").is_file() for task in TASKS):
        raise EdgeflError(f"This benchmark needs --data-dir with the folders {', '.join(TASKS)}.")
    with scratch_folder() as folder:
        files, runs = _write_corpus(data_dir, folder), {}
        for way, settings in WAYS.items():
            job = load_job(None, [*f"{MODEL} {PRETRAINING} {settings}".split(), *files])
            with simulated(job, f"pre-training, {way}") as (runs[way], bundle):
                shutil.copytree(bundle, folder / way)
        starts = {"none": [], **{way: [f"model.start_from={folder / way}"] for way in WAYS}}
        accuracy = {
            task: {way: _fine_tune(data_dir / task, way, start) for way, start in starts.items()}
            for task in TASKS
        }
    loss = {way: run["score"] for way, run in runs.items()}
    met = max(loss.values()) <= AIM * loss["central"]
    return {"met": met, "validation_loss": loss, "fine_tuned_accuracy": accuracy, **runs}


def _write_corpus(data_dir: Path, folder: Path) -> list[str]:
    """The distinct sentences of the tasks' training files. Returns the job's settings for them."""
    sentences: set[str] = set()
    for task, columns in TASKS.items():
        with (data_dir / task / "train.csv").open(newline="", encoding="utf-8") as file:
            sentences.update(row[column] for row in csv.DictReader(file) for column in columns)
    rows = random.Random(0).sample(sorted(sentences), len(sentences))
    shares = {"train": rows[VALIDATION_ROWS:], "validation": rows[:VALIDATION_ROWS]}
    for key, share in shares.items():
        write_csv(folder / f"{key}.csv", ([text] for text in ["text", *share]))
    return [f"data.{key}={folder / key}.csv" for key in shares]


def _fine_tune(task: Path, way: str, start: list[str]) -> float:
    files = [f"data.{key}={task / key}.csv" for key in ("train", "test")]
    settings = [*f"{MODEL} {FINE_TUNING}".split(), f"data.inputs={TASKS[task.name]}"]
    job = load_job(None, [*settings, *files, *start])
    return main_figures(job, f"{task.name}, {way}")["score"]
