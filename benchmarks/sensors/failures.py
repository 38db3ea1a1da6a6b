"""AI4I: a failure in 3.4% of rows, from a category and five readings."""

from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import f1_score

from benchmarks.sensors.jobs import Settings, dataset, every_way, job_of, numbers
from edgefl.bench import Figures
from edgefl.bench.reference_jobs import main_figures, prepared_data
from edgefl.job import Job
from edgefl_models.data import read_table

READINGS = [
    *("Air temperature [K]", "Process temperature [K]"),
    *("Rotational speed [rpm]", "Torque [Nm]", "Tool wear [min]"),
]
TARGET = "Machine failure"
SEEDS = (0, 1, 2)  # each holds out another fifth of the rows
TARGET_F1 = 0.70


def _job(folder: Path, changes: Settings) -> Job:
    data: Settings = {"task": "classify", "inputs": ["Type", *READINGS], "target": TARGET}
    data |= {"metric": "macro_f1", "train": folder / "ai4i2020.csv"}
    return job_of(40, data, {"devices": 5}, changes)


def trained(folder: Path, changes: Settings) -> Figures:
    jobs = [_job(folder, changes | {"seed": seed}) for seed in SEEDS]
    runs = [main_figures(job, f"failures {changes}, seed {job.seed}") for job in jobs]
    each = [run["other_scores"]["rare_f1"] for run in runs]
    return runs[0] | {"f1": fmean(each), "f1_by_seed": each}


def _rows(file: Path) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    kinds = ["LMH".index(kind) for kind in read_table(file, text=["Type"]).text["Type"]]
    return np.column_stack([kinds, numbers(file, READINGS)]), numbers(file, [TARGET])[:, 0]


def boosted_trees(folder: Path) -> float:
    scores = []
    for seed in SEEDS:
        with prepared_data(_job(folder, {"seed": seed})) as (prepared, _):
            trees = HistGradientBoostingClassifier(random_state=0).fit(*_rows(prepared.train))
            features, true = _rows(prepared.test)
        scores.append(f1_score(true, trees.predict(features)))
    return fmean(scores)


def measure_failures(data_dir: Path | None) -> Figures:
    ways = every_way(partial(trained, folder := dataset(data_dir, "ai4i")))
    return {"met": ways["fleet"]["f1"] >= TARGET_F1, **ways, "boosted_trees": boosted_trees(folder)}
