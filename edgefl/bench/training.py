"""Training adapters on a quantized base, beside transformers and PEFT in float32."""

import itertools
import tempfile
from pathlib import Path

import numpy as np

from edgefl.bench import workloads
from edgefl.bench.sides import THREADS, Figures, compare, run_side, time_passes
from edgefl_models.examples import Batch, Examples, load_examples
from edgefl_models.package import ModelPackage

PASSES = 3


def measure_training(data_dir: Path | None) -> Figures:
    """Speeds are in rows for MiniLM, and in tokens for SmolLM2. The ratios on top are MiniLM's."""
    minilm = _measure("prepare_intents", data_dir, {"train.csv": "clinc150/train.csv"})
    smollm = _measure("prepare_language", data_dir, {"train.txt": "tinyshakespeare/input.txt"})
    ratios = {key: value for key, value in minilm.items() if key.endswith("_ratio")}
    return {**ratios, "threads": THREADS, "minilm": minilm, "smollm2": smollm}


def _measure(prepare: str, data_dir: Path | None, files: dict[str, str]) -> Figures:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = workloads.copy_data(data_dir, files, folder)
        work = run_side(f"{__name__}:{prepare}", folder)
        ours = run_side(f"{__name__}:train_ours", folder)
        theirs = run_side(f"{__package__}.peers:train_peft", folder)
    return {"data": data, **work, **compare(ours, theirs)}


def prepare_intents(folder: Path) -> Figures:
    return _write_inputs(workloads.intents_package(folder), folder / "train.csv", steps=16)


def prepare_language(folder: Path) -> Figures:
    return _write_inputs(workloads.language_package(folder), folder / "train.txt", steps=2)


def _write_inputs(package: ModelPackage, data: Path, steps: int) -> Figures:
    """Both sides get these batches, and adapters of one rank on the same matrices."""
    from edgefl_models.architectures.pretrained.peft_export import export_adapters

    examples, settings = load_examples(package, data), package.spec.train
    random = np.random.default_rng(0)
    for step in range(steps):
        batch = examples.take(random.choice(len(examples), settings.batch, replace=False), random)
        np.savez(data.parent / f"batch-{step:02}.npz", allow_pickle=False, **batch)
    export_adapters(package, package.initial_weights(0), data.parent / "adapters")
    return {"model": package.spec.model.name, "rank": settings.lora_rank, "batch": settings.batch}


def read_batches(folder: Path) -> tuple[list[Batch], int]:
    """The batches, and the number of targets in them: rows, or a language model's tokens."""
    batches = [dict(np.load(path)) for path in sorted(folder.glob("batch-*.npz"))]
    return batches, sum(int((batch["target"] >= 0).sum()) for batch in batches)


def train_ours(folder: Path) -> Figures:
    from edgefl_models.architectures.pretrained.kernels import fastest_kernel
    from edgefl_models.training.trainer import Trainer

    package, (batches, targets) = ModelPackage(folder / "kit"), read_batches(folder)
    trainer, weights, turns = (
        Trainer(package, threads=THREADS),
        package.initial_weights(0),
        itertools.cycle(batches),
    )
    examples = Examples(package.spec.train.batch, lambda *_: next(turns))

    def one_pass() -> None:
        trainer.train(weights, examples, seed=0, progress=0.0, steps=len(batches))

    return {**time_passes(one_pass, targets, PASSES), "kernel": fastest_kernel()}
