"""C-MAPSS: the cycles that an engine has left, from its last 30."""

from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from sklearn.ensemble import HistGradientBoostingRegressor

from benchmarks.sensors.jobs import Settings, dataset, every_way, job_of, numbers
from edgefl.bench import Figures
from edgefl.bench.reference_jobs import main_figures

SENSORS = [f"sensor_{n}" for n in (2, 3, 4, 7, 8, 9, 11, 12, 13, 14, 15, 17, 20, 21)]
WINDOW = 30
TARGET_RMSE = 13.5


def trained(folder: Path, changes: Settings) -> Figures:
    data: Settings = {"task": "regress", "inputs": SENSORS, "target": "rul", "metric": "rmse"}
    data |= {"window": WINDOW, "group": "engine", "validation": folder / "val.csv"}
    data |= {"train": folder / "train.csv", "test": folder / "test.csv"}
    return main_figures(job_of(40, data, {"devices": 10}, changes), f"engines {changes}")


def _means_and_slopes(file: Path) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    windows = sliding_window_view(numbers(file, ["engine", "rul", *SENSORS]), WINDOW, axis=0)
    windows = windows[windows[:, 0, 0] == windows[:, 0, -1]]
    readings, ramp = windows[:, 2:], np.linspace(-1, 1, WINDOW)
    return np.hstack([readings.mean(2), readings @ ramp]), windows[:, 1, -1]


def boosted_trees(folder: Path) -> float:
    trees = HistGradientBoostingRegressor(random_state=0)
    trees.fit(*_means_and_slopes(folder / "train.csv"))
    features, true = _means_and_slopes(folder / "test.csv")
    return float(np.sqrt(np.mean((trees.predict(features) - true) ** 2)))


def measure_engines(data_dir: Path | None) -> Figures:
    ways = every_way(partial(trained, folder := dataset(data_dir, "cmapss")))
    met = ways["fleet"]["score"] <= TARGET_RMSE
    return {"met": met, **ways, "boosted_trees": boosted_trees(folder)}
