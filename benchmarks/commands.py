"""Voice commands: their slots by tagging, and their intent as a chat model's JSON."""

import json
import shutil
from pathlib import Path
from statistics import fmean

from benchmarks.learning import UNMASKED
from edgefl.bench import Figures
from edgefl.bench.measuring import scratch_folder
from edgefl.bench.reference_jobs import figures_of, reference_job, simulated
from edgefl.simulation.simulator import simulation_job
from edgefl_models.serving import Predictor

CHAT = (
    "rounds=6 data.task=chat data.metric=exact_match train.steps=16 train.batch=4 "
    "model.name=hf:HuggingFaceTB/SmolLM2-135M-Instruct simulate.devices=3 simulate.partition=iid"
)
CHECKED_ROWS = 21  # of the validation file; they decide what is released


def measure_slots(data_dir: Path | None) -> Figures:
    ours = figures_of("slots", data_dir)
    unmasked = figures_of("slots", data_dir, UNMASKED)
    return {"met": ours["onnx_score"] >= 0.90, "default": ours, "unmasked": unmasked}


def as_chats(commands: str | None) -> list[dict[str, str]]:
    rows = map(json.loads, Path(str(commands)).read_text(encoding="utf-8").splitlines())
    return [
        {"prompt": " ".join(row["tokens"]), "response": json.dumps({"intent": row["intent"]})}
        for row in rows
    ]


def train_chat(data_dir: Path | None, folder: Path, *changes: str) -> Figures:
    """Leaves the bundle in `folder`/model. Its own scores are on a few validation rows."""
    data = reference_job("slots", data_dir).data
    files = {"train": as_chats(data.train), "validation": as_chats(data.validation)[:CHECKED_ROWS]}
    paths = [f"data.{key}={_saved(folder / f'{key}.jsonl', files[key])}" for key in files]
    job = simulation_job(None, None, None, [*CHAT.split(), *paths, *changes])
    with simulated(job, "chat") as (figures, bundle):
        shutil.copytree(bundle, folder / "model")
    return figures


def score_chat(data_dir: Path | None, folder: Path) -> Figures:
    """`evaluate` on all test rows, and what `predict` writes for every seventh of them."""
    rows, predictor = (
        as_chats(reference_job("slots", data_dir).data.test),
        Predictor(folder / "model"),
    )
    score = predictor.score_file(_saved(folder / "test.jsonl", rows))
    pairs = zip(predictor.predict(rows[::7]), rows[::7], strict=True)
    written = fmean(answer["prediction"] == row["response"] for answer, row in pairs)
    return {"met": score.value >= 0.90, "exact_match": score.value, "written_exactly": written}


def measure_chat(data_dir: Path | None) -> Figures:
    with scratch_folder() as folder:
        run = train_chat(data_dir, folder)
        return score_chat(data_dir, folder) | {"run": run}


def _saved(path: Path, rows: list[dict[str, str]]) -> Path:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path
