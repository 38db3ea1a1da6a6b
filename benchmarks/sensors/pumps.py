"""SKAB: a pump's faults, learned from normal running alone."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from benchmarks.sensors.jobs import Settings, dataset, every_way, job_of, numbers
from edgefl.bench import Figures
from edgefl.bench.measuring import scratch_folder
from edgefl.bench.reference_jobs import simulated
from edgefl.job import Job
from edgefl_models.serving import Predictor
from edgefl_models.tasks.anomaly import detection
from edgefl_models.tasks.thresholds import MARGIN, QUANTILE

COLUMNS = [
    *("Accelerometer1RMS", "Accelerometer2RMS", "Current", "Pressure"),
    *("Temperature", "Thermocouple", "Voltage", "Volume Flow RateRMS"),
]
MEAN_ROWS = 10
TARGET_AUC, TARGET_F1, MOST_FALSE_ALARMS = 0.83, 0.77, 0.25
FITTED_ROWS = 280  # of a training file's 400, where faults are injected into the rest
INJECTIONS = 6
MARGINS = (1.1, 1.2, 1.3, 1.4, 1.5, 1.75, 2.0)

Doubles = NDArray[np.float64]
Scored = tuple[Doubles, Doubles]  # the anomaly scores of normal rows, and of faults


def _job(train: Path, test: Path | None, changes: Settings) -> Job:
    data: Settings = {"task": "anomaly", "target": "anomaly", "time": "datetime"}
    data |= {"scaling": "device", "train": train} | ({"test": test} if test else {})
    return job_of(20, data, {"partition": "file"}, changes)


def _recordings(folder: Path) -> Iterator[tuple[Path, Path]]:
    return ((file, folder / "test" / file.name) for file in sorted(folder.glob("train/*.csv")))


def _parted(scores: Iterable[float], test: Path) -> Scored:
    each, is_fault = np.fromiter(scores, np.float64), numbers(test, ["anomaly"])[:, 0] > 0
    return each[~is_fault], each[is_fault]


def _pooled(recordings: Iterable[Scored], threshold: float = 1.0) -> Figures:
    """Over all rows together, as the publisher's leaderboard counts them."""
    usual, faults = (np.concatenate(each) / threshold for each in zip(*recordings, strict=True))
    return detection(usual, faults)


def trained(folder: Path, changes: Settings) -> Figures:
    job = _job(folder / "train", folder / "test", changes)
    with simulated(job, f"pumps {changes}") as (figures, bundle):
        if job.method == "local":  # the bundle is only the first device's
            return figures
        scored = []
        for normal, test in _recordings(folder):
            answers = Predictor(bundle, threads=1, normal=normal).predict_file(test)
            scored.append(_parted((float(str(a["anomaly_score"])) for a in answers), test))
    return figures | {"pooled": _pooled(scored)}


def _trailing_means(values: Doubles) -> Doubles:
    sums = values.cumsum(0)
    sums[MEAN_ROWS:] -= sums[:-MEAN_ROWS].copy()
    return sums / np.minimum(np.arange(1, len(values) + 1), MEAN_ROWS)[:, None]


def mahalanobis(folder: Path) -> Figures:
    """Of 10-row means, on each device by itself, with the threshold rule of the task."""
    scored = []
    for normal, test in _recordings(folder):
        usual, asked = (_trailing_means(numbers(file, COLUMNS)) for file in (normal, test))
        usual = usual[MEAN_ROWS - 1 :]
        centre, spread = usual.mean(0), usual.std(0) + 1e-9
        usual, asked = (usual - centre) / spread, (asked - centre) / spread
        inverse = np.linalg.pinv(np.cov(usual.T))
        known, scores = (np.sqrt(((each @ inverse) * each).sum(1)) for each in (usual, asked))
        scored.append(_parted(scores / (MARGIN * np.quantile(known, QUANTILE)), test))
    each = [detection(*recording) for recording in scored]
    means = {name: fmean(figures[name] for figures in each) for name in each[0]}
    return means | {"pooled": _pooled(scored)}


def measure_pumps(data_dir: Path | None) -> Figures:
    ways = every_way(partial(trained, folder := dataset(data_dir, "skab")))
    ours = ways["fleet"]["pooled"]
    met = ours["auc"] >= TARGET_AUC and ours["f1"] >= TARGET_F1
    met &= ours["false_alarm_rate"] <= MOST_FALSE_ALARMS
    return {"met": met, **ways, "mahalanobis": mahalanobis(folder)}


def _with_fault(values: Doubles, spread: Doubles, random: np.random.Generator) -> Doubles:
    """A step, a ramp, noise or a swing of 1.5 to 8 spreads, in one or two columns."""
    rows = np.arange(len(values))
    step, ramp = np.ones(len(rows)), np.minimum(1, rows / 30)
    shapes = step, step, ramp, random.normal(size=len(rows)), np.sin(rows / random.uniform(2, 10))
    shape, faulty = shapes[random.integers(len(shapes))], values.copy()
    for column in random.choice(len(spread), random.integers(1, 3), replace=False):
        size = random.choice([-1, 1]) * np.exp(random.uniform(np.log(1.5), np.log(8)))
        faulty[:, column] += size * spread[column] * shape
    return faulty


def _injected(predictor: Predictor, file: Path, random: np.random.Generator) -> Iterator[Scored]:
    """The held-out rows as they are, and with a fault."""
    values = numbers(file, COLUMNS)
    spread, onset = values[:FITTED_ROWS].std(0), FITTED_ROWS + 20

    def scores(series: Doubles, first: int) -> Doubles:
        ends = range(first + 1, len(series) + 1)
        windows = [series[end - predictor.context : end].astype(np.float32) for end in ends]
        answers = predictor.answer_windows(windows, [""] * len(windows))
        return np.array([answer["anomaly_score"] for answer in answers])

    usual = scores(values, onset)
    for _ in range(INJECTIONS):
        faulty = np.vstack([values[:onset], _with_fault(values[onset:], spread, random)])
        yield usual, scores(faulty, onset)


def injected(folder: Path, changes: Settings) -> Figures:
    """It reads no test file. The threshold's margin and the signs were chosen by these figures."""
    random, files = np.random.default_rng(0), [normal for normal, _ in _recordings(folder)]
    with scratch_folder() as early:
        for file in files:
            lines = file.read_text().splitlines(keepends=True)
            (early / file.name).write_text("".join(lines[: 1 + FITTED_ROWS]))
        with simulated(_job(early, early, changes), f"injected {changes}") as (_, bundle):
            predictors = (Predictor(bundle, threads=1, normal=early / file.name) for file in files)
            pairs = zip(predictors, files, strict=True)
            scored = [each for pair in pairs for each in _injected(*pair, random)]
    return {f"margin_{margin}": _pooled(scored, margin / MARGIN) for margin in MARGINS}


def measure_injected(data_dir: Path | None) -> Figures:
    return injected(dataset(data_dir, "skab"), {"method": "central", "train.steps": 2})
