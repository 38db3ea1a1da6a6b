"""ETT: four days of every column from the last two weeks, with a device for each station."""

from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from benchmarks.sensors.jobs import Settings, dataset, every_way, job_of, numbers
from edgefl.bench import Figures
from edgefl.bench.measuring import scratch_folder
from edgefl.bench.reference_jobs import main_figures

COLUMNS = ["HUFL", "HULL", "MUFL", "MULL", "LUFL", "LULL", "OT"]
STATIONS = ("ETTh1.csv", "ETTh2.csv")
WINDOW, HORIZON = 336, 96
# The usual split. A part begins a window early, so that its first forecast is of its first row.
PARTS = {"train": (0, 8640), "validation": (8640 - WINDOW, 11520), "test": (11520 - WINDOW, 14400)}
TARGET_MSE, TARGET_COVERAGE = (0.39, 0.30), (0.75, 0.85)


def trained(folder: Path, changes: Settings) -> Figures:
    data: Settings = {"task": "forecast", "inputs": COLUMNS, "time": "date"}
    data |= {"window": WINDOW, "horizon": HORIZON}
    with scratch_folder() as split:
        for part, (first, end) in PARTS.items():
            (split / part).mkdir()
            data[part] = split / part
            for name in STATIONS:
                header, *lines = (folder / name).read_text().splitlines(keepends=True)
                (split / part / name).write_text("".join([header, *lines[first:end]]))
        job = job_of(30, data, {"partition": "file"}, changes)
        return main_figures(job, f"forecast {changes}")


def _windows(values: NDArray[np.float64], part: str) -> list[NDArray[np.float64]]:
    """Each column's windows and their futures, less the window's mean."""
    spans = sliding_window_view(values[slice(*PARTS[part])], WINDOW + HORIZON, axis=0)
    spans = spans.reshape(-1, WINDOW + HORIZON)
    return np.hsplit(spans - spans[:, :WINDOW].mean(1, keepdims=True), [WINDOW])


def linear_map(folder: Path) -> list[float]:
    """One map for all columns of a station, by least squares."""
    errors = []
    for name in STATIONS:
        values = numbers(folder / name, COLUMNS)
        values /= values[slice(*PARTS["train"])].std(0)
        (past, future), (asked, true) = _windows(values, "train"), _windows(values, "test")
        weights = np.linalg.solve(past.T @ past + np.eye(WINDOW), past.T @ future)
        errors.append(float(np.mean((asked @ weights - true) ** 2)))
    return errors


def measure_forecast(data_dir: Path | None) -> Figures:
    ways = every_way(partial(trained, folder := dataset(data_dir, "ett")))
    # Two devices are too few for masks, unless the job accepts a sum of two.
    ways["masked"] = trained(folder, {"privacy.threshold": 2})
    ours, (low, high) = ways["fleet"], TARGET_COVERAGE
    met = all(np.less_equal(ours["device_scores"], TARGET_MSE))
    met &= low <= ours["other_scores"]["coverage"] <= high
    return {"met": met, **ways, "linear_map": linear_map(folder)}
