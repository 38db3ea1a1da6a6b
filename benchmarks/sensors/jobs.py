"""The sensor jobs, and the ways in which each is trained."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgefl.bench import Figures
from edgefl.job import Job
from edgefl.simulation.simulator import simulation_job
from edgefl_models.data import read_table
from edgefl_models.errors import EdgeflError

Settings = dict[str, object]

WAYS: dict[str, Settings] = {
    "fleet": {},
    "unmasked": {"privacy.secure_sum": False},
    "alone": {"method": "local"},
    "central": {"method": "central"},
}


def dataset(data_dir: Path | None, name: str) -> Path:
    if not (data_dir and (data_dir / name).is_dir()):
        raise EdgeflError(
            f"This benchmark needs --data-dir with a folder {name}. See docs/figures.md."
        )
    return data_dir / name


def job_of(rounds: int, data: Settings, simulate: Settings, changes: Settings) -> Job:
    data = {key: str(value) if isinstance(value, Path) else value for key, value in data.items()}
    return simulation_job(
        {"rounds": rounds, "data": data, "simulate": simulate}, None, None, changes
    )


def every_way(run: Callable[[Settings], Figures]) -> Figures:
    return {way: run(changes) for way, changes in WAYS.items()}


def numbers(file: Path, names: list[str]) -> NDArray[np.float64]:
    """(rows, names)."""
    columns = read_table(file, numbers=names).numbers
    return np.stack([columns[name] for name in names], 1).astype(np.float64)
