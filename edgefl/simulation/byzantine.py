"""How a simulation's Byzantine devices misbehave: by wrong updates, or by wrong labels."""

import csv
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from edgefl_models.data import read_table
from edgefl_models.errors import EdgeflError
from edgefl_models.settings import DataSettings
from edgefl_models.weights import Weights, add, norm, scale, subtract

TOO_LARGE = 10  # times the update that the device would have sent


def scaled_update(first: Weights, trained: Weights, seed: int) -> Weights:
    return add(first, scale(subtract(trained, first), -TOO_LARGE))


def noise_update(first: Weights, trained: Weights, seed: int) -> Weights:
    random, size = np.random.default_rng(seed), sum(tensor.size for tensor in first.values())
    noise = {name: random.standard_normal(first[name].shape, np.float32) for name in sorted(first)}
    return add(first, scale(noise, TOO_LARGE * norm(subtract(trained, first)) / math.sqrt(size)))


# Flipped labels are in the device's file, so its training needs no change.
TAMPERING = {"scaled": f"{__name__}:scaled_update", "noise": f"{__name__}:noise_update"}


def flip_labels(share: Path, data: DataSettings, train: Path) -> None:
    """`share` was cut from `train`."""
    wrong = _wrong_target(data, train)
    with share.open(encoding="utf-8", newline="") as file:
        names, *rows = csv.reader(file)
    column = names.index(str(data.target))
    for row in rows:
        if cell := row[column].strip():
            row[column] = wrong(cell)
    with share.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([names, *rows])


def _wrong_target(data: DataSettings, train: Path) -> Callable[[str], str]:
    target = str(data.target)
    if data.task == "classify":
        found = read_table(train, text=[target]).text[target].values
        labels = list(data.labels or sorted(filter(None, found)))
        following = dict(zip(labels, labels[1:] + labels[:1], strict=True))
        return lambda label: following.get(label, label)
    if data.task == "regress":
        mean = float(np.nanmean(read_table(train, numbers=[target]).numbers[target]))
        return lambda cell: _mirrored(cell, mean)
    raise EdgeflError(
        f"simulate.bad.flipped needs labels or numbers to flip, and {data.task} has none. "
        "Use simulate.bad.scaled or simulate.bad.noise."
    )


def _mirrored(cell: str, mean: float) -> str:
    try:
        return repr(2 * mean - float(cell))
    except ValueError:  # a mark for a missing number
        return cell
