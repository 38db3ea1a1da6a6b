"""What absent, lossy and slow devices cost in accuracy and time, through `simulate`."""

import tempfile
from pathlib import Path
from typing import Any

from edgefl.simulation.progress import Progress
from edgefl.simulation.simulator import run_simulation, simulation_job
from edgefl_models.errors import EdgeflError

MAX_POINTS_LOST = 2.0
# Scores that differ by less count as the same: it is 3 of the 360 test digits.
SAME_WITHIN_POINTS = 1.0

INTENTS_SCRATCH = """
rounds = 30
data = { task = "classify", inputs = ["text"], target = "label", max_tokens = 32 }
model = { name = "transformer", width = 128, layers = 2, heads = 4 }
train = { steps = 16, batch = 32 }
simulate = { devices = 10, partition = "dirichlet:0.3" }
"""
ABSENCES = "simulate.faults={away=0.3,lost=0.1}", "round.quorum=7", "round.deadline_s=5"
UNEQUAL = "simulate.devices=10", "simulate.training_s=[1,1,1,1,10]", "train.steps=8"
WAITING = ("rounds=16",)
BUFFERED = "rounds=40", "round.buffer=5"


def measure_absences(data_dir: Path | None) -> dict[str, Any]:
    if data_dir is None or not (data_dir / "clinc150").is_dir():
        raise EdgeflError("This benchmark needs --data-dir, with clinc150/train.csv and test.csv.")
    with tempfile.TemporaryDirectory(prefix="edgefl-") as folder:
        job = Path(folder, "job.toml")
        job.write_text(INTENTS_SCRATCH)
        files = job, data_dir / "clinc150" / "train.csv", data_dir / "clinc150" / "test.csv"
        clean, faulty = (_simulate(settings, *files) for settings in ((), ABSENCES))
    points = round(100 * (clean["score"] - faulty["score"]), 2)
    met = points <= MAX_POINTS_LOST and faulty["devices_agree"]
    return {"met": met, "points_lost": points, "clean": clean, "faulty": faulty}


def measure_asynchronous() -> dict[str, Any]:
    """The demo's digits on ten devices, two of which take ten times as long over a round."""
    waiting, buffered = (_simulate((*UNEQUAL, *settings)) for settings in (WAITING, BUFFERED))
    points = round(100 * (waiting["score"] - buffered["score"]), 2)
    time_ratio = round(buffered["seconds"] / waiting["seconds"], 3)
    return {
        "met": points <= SAME_WITHIN_POINTS and time_ratio <= 0.5,
        "points_lost": points,
        "time_ratio": time_ratio,
        "waiting": waiting,
        "buffered": buffered,
    }


def _simulate(
    settings: tuple[str, ...],
    job_file: Path | None = None,
    train: Path | None = None,
    test: Path | None = None,
) -> dict[str, Any]:
    job = simulation_job(job_file, train, test, settings)
    with tempfile.TemporaryDirectory(prefix="edgefl-") as out:
        report = run_simulation(job, "mosquitto", Path(out), Progress(job.rounds))
    hashes = {device["weights_sha256"] for device in report["devices"]}
    return {
        "settings": settings,
        "score": report["score"],
        "seconds": round(sum(record["seconds"] for record in report["rounds"]), 1),
        "updates": sum(record["devices"] for record in report["rounds"]),
        "up_bytes": round(report["up_bytes"]),
        "down_bytes": round(report["down_bytes"]),
        "devices_agree": hashes == {report["weights_sha256"]},
    }
