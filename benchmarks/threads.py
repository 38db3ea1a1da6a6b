"""Training with a device's default threads, with and without other programs."""

import importlib
import os
import random
import shutil
import statistics
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from edgefl.bench import Figures
from edgefl.bench.measuring import run_apart
from edgefl.bench.workloads import CLINC, INTENTS, PACKAGE, copied, package_for, write_csv
from edgefl.harness.processes import Child
from edgefl_models.package import ModelPackage, load_examples

MODELS = {
    "text": INTENTS,
    "sensors": "data.window=128 data.target=label",
    "large": f"{INTENTS} model.width=384 model.layers=2",  # which takes all cores
}
TRAIN = "train.csv"
CORES = os.cpu_count() or 1
STEPS, REPEATS, SECONDS_EACH = 2, 3, 0.3
MOST_BESIDE_OTHERS = 1.5
MOST_WHEN_IDLE = 1.05  # no loss, within the noise of two processes


def measure_threads() -> Figures:
    """Each ratio is of times, so lower is better. Run it on an idle machine."""
    with copied(None, CLINC) as (folder, _):
        for model in MODELS:
            (folder / model).mkdir()
            shutil.copy(folder / TRAIN, folder / model)
        _write_readings(folder / "sensors" / TRAIN)
        for model, settings in MODELS.items():
            package_for(settings, folder / model / TRAIN)
        ours, spinning = (run_apart(f"{__name__}:{f}", folder) for f in ("as_device", "as_torch"))
    models = {
        model: {
            "busy_over_one_thread": ours[model]["busy default"] / ours[model]["busy one"],
            "idle_over_spinning": ours[model]["idle default"] / spinning[model],
            "idle_over_one_thread": ours[model]["idle default"] / ours[model]["idle one"],
            "step_ms": {**ours[model], "idle spinning": spinning[model]},
        }
        for model in MODELS
    }
    busy = max(each["busy_over_one_thread"] for each in models.values())
    idle = max(each["idle_over_spinning"] for each in models.values())
    met = busy <= MOST_BESIDE_OTHERS and idle <= MOST_WHEN_IDLE
    return {"met": met, "busy_ratio": busy, "idle_ratio": idle, "cores": CORES, **models}


def _write_readings(path: Path) -> None:
    draw = random.Random(0)
    rows = (
        [*(f"{draw.gauss(0, 1):.3f}" for _ in range(6)), "ab"[row // 512 % 2]]
        for row in range(8192)
    )
    write_csv(path, [[*"uvwxyz", "label"], *rows])


def as_device(folder: Path) -> Figures:
    _unset_policy()
    importlib.import_module("edgefl_device")  # which sets its own
    return _step_times(folder, {"default": None, "one": 1})


def as_torch(folder: Path) -> Figures:
    """All cores, and threads that spin. On busy cores one step of that can take seconds."""
    _unset_policy()
    return {model: _in_turns(folder / model, {"all": CORES})["all"] for model in MODELS}


def _unset_policy() -> None:
    assert not {"torch", "edgefl_device"} & sys.modules.keys(), "OpenMP reads its policy only once"
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "OMP_NUM_THREADS"):
        os.environ.pop(name, None)


def _step_times(folder: Path, threads: Mapping[str, int | None]) -> Figures:
    """Idle, and then beside one busy program for each core."""
    times: Figures = {model: {} for model in MODELS}
    with ExitStack() as others:
        for load in ("idle", "busy"):
            for _ in range(CORES * (load == "busy")):
                spinner = [sys.executable, "-c", "while True: pass"]
                others.enter_context(Child(spinner, log=folder / "busy.log"))
            for model in MODELS:
                for name, taken in _in_turns(folder / model, threads).items():
                    times[model][f"{load} {name}"] = taken
    return times


def _in_turns(folder: Path, threads: Mapping[str, int | None]) -> dict[str, float]:
    """The median milliseconds of a step with each number of threads."""
    from edgefl_models.training.trainer import Trainer

    package = ModelPackage(folder / PACKAGE)
    weights, examples = package.initial_weights(0), load_examples(package, folder / TRAIN)
    trainers = {name: Trainer(package, threads=count) for name, count in threads.items()}
    for trainer in trainers.values():
        trainer.train(weights, examples, seed=0, progress=0.0, steps=1)
    taken: dict[str, list[float]] = {name: [] for name in threads}
    for name in [*threads] * REPEATS:
        began, steps = time.perf_counter(), 0
        while (seconds := time.perf_counter() - began) < SECONDS_EACH:
            trainers[name].train(weights, examples, seed=0, progress=0.0, steps=STEPS)
            steps += STEPS
        taken[name].append(1000 * seconds / steps)
    return {name: statistics.median(each) for name, each in taken.items()}
