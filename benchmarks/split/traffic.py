"""`intents-minilm` as a split job, with each kind of traffic."""

from pathlib import Path

from edgefl.bench.reference_jobs import Figures, figures_of

MIN_ACCURACY = 0.92
MIN_SAVING = 3.5
MAX_LOST = 0.01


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
