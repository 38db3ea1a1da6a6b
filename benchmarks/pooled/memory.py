"""A device's peak memory in a pool of eight, beside that of training the whole model."""

import os
from pathlib import Path

from benchmarks.site import running_pool
from edgefl.bench import Figures
from edgefl.bench.measuring import peak_mb, run_apart
from edgefl.methods.pooled_experts.model.layout import BackbonePackage
from edgefl_models.package import ModelPackage, load_examples
from edgefl_models.training.allocator import give_back_freed_memory

DEVICES = 8
TARGET = 0.7
JOB = "rounds=2 train.steps=2 model.width=256 model.layers=4 model.experts=48"


def measure_memory(data_dir: Path | None) -> Figures:
    """The peak is over a device's whole life: its turns, its hosting, and collecting its model."""
    with running_pool(DEVICES, data_dir, JOB) as (site, _):
        site.wait(lambda: site.status()["done"], every_s=5)
        peaks = {name: peak_mb(site.running[name].process.pid) for name in site.data}
        collected = sum(site.status(name)["release"] is not None for name in site.data)
        turns = [record["devices"] for record in site.status()["history"]]
        package, first = BackbonePackage(site.package.folder), next(iter(site.data))
        (site.folder / first / "text.txt").symlink_to(site.data[first])
        idle, *whole = (
            run_apart(f"{__name__}:{side}", site.folder / first)["peak_mb"]
            for side in ("idle_process", "whole_model", "whole_model_giving_back")
        )
    saved = 1 - (max(peaks.values()) - idle) / (min(whole) - idle)
    return {
        "met": saved >= TARGET and collected == DEVICES and set(turns) == {DEVICES},
        "saved": saved,
        "parameters": package.whole.trainable_parameters,
        "backbone_parameters": package.trainable_parameters,
        "idle_mb": idle,
        "whole_model_mb": dict(zip(("plain", "giving_back"), whole, strict=True)),
        "devices_mb": peaks,
        "turns": turns,
        "collected": collected,
        "data": site.source,
    }


def idle_process(folder: Path) -> Figures:
    """Has loaded the trainer's code, and no model."""
    import edgefl_models.training.trainer  # noqa: F401

    return {"peak_mb": peak_mb(os.getpid())}


def whole_model(folder: Path) -> Figures:
    """Only the trainer, without the copies that a device in a fleet makes for its update."""
    from edgefl_models.training.trainer import Trainer

    package = ModelPackage(folder / "kit")
    examples = load_examples(package, folder / "text.txt")
    Trainer(package).train(package.initial_weights(0), examples, seed=0, progress=0)
    return {"peak_mb": peak_mb(os.getpid())}


def whole_model_giving_back(folder: Path) -> Figures:
    """With the allocator set as a pool's devices set it."""
    give_back_freed_memory()
    return whole_model(folder)
