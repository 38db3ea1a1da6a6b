"""Made-up pumps, and untrained models of them, which answer each window in their own way."""

import csv
import random

from edgefl_models.bundle import write_bundle
from edgefl_models.package_building import build_package
from edgefl_models.settings import DataSettings, ModelSettings, TrainSettings

START = 1709251200
READINGS = ("flow", "amps")


def readings(count, seed=0, first=0):
    draw = random.Random(seed)
    return [
        {
            "time": START + 10 * row,
            "flow": round(draw.gauss(30, 1), 2),
            "amps": round(draw.gauss(4, 0.2), 3),
            "mode": draw.choice(["auto", "hand"]),
            "life": count - row,
        }
        for row in range(first, first + count)
    ]


def save(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def make_bundles(folder, seeds=(0,), **data):
    """One for each seed, as the releases of one job."""
    (folder / "package").mkdir(parents=True)
    package = build_package(
        folder / "package",
        DataSettings(**{"inputs": READINGS, "window": 8, "time": "time", **data}),
        ModelSettings(width=8, layers=1, heads=1),
        TrainSettings(),
        sample=save(folder / "sample.csv", [row | {"pump": "p"} for row in readings(400)]),
        seed=0,
    )
    bundles = [folder / "bundles" / str(seed) for seed in seeds]
    for seed, bundle in zip(seeds, bundles, strict=True):
        bundle.mkdir(parents=True)
        weights = package.initial_weights(seed)
        shaken = {
            name: tensor + 0.1 * (seed + 1) * (tensor == 0) for name, tensor in weights.items()
        }
        write_bundle(package, shaken, bundle)
    return bundles
