"""FedBERT in small: a fleet pre-trains an encoder on unlabelled text, and tasks start from it."""

import csv
import random
import shutil
import tempfile
from pathlib import Path

from edgefl.bench.reference_jobs import Figures, simulated
from edgefl.job.file import load_job
from edgefl_models.errors import EdgeflError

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


def measure_pretraining(data_dir: Path | None) -> Figures:
    if data_dir is None or not all((data_dir / task / "test.csv").is_file() for task in TASKS):
        raise EdgeflError(f"This benchmark needs --data-dir with the folders {', '.join(TASKS)}.")
    with tempfile.TemporaryDirectory(prefix="edgefl-") as name:
        folder, runs = Path(name), {}
        files = _write_corpus(data_dir, folder)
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
        with (folder / f"{key}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([text] for text in ["text", *share])
    return [f"data.{key}={folder / key}.csv" for key in shares]


def _fine_tune(task: Path, way: str, start: list[str]) -> float:
    files = [f"data.{key}={task / key}.csv" for key in ("train", "test")]
    settings = [*f"{MODEL} {FINE_TUNING}".split(), f"data.inputs={TASKS[task.name]}"]
    with simulated(load_job(None, [*settings, *files, *start]), f"{task.name}, {way}") as run:
        return run[0]["score"]
