"""Answering one query at a time from MiniLM's bundle, beside transformers on torch in float32."""

from collections.abc import Callable
from pathlib import Path

from edgefl.bench import Figures
from edgefl.bench.measuring import THREADS, time_passes
from edgefl.bench.workloads import CLINC, MINILM_JOB, package_for, side_by_side
from edgefl_models.data import read_table

TRAINING_STEPS = 200
QUERIES = 200
PASSES = 5


def measure_serving(data_dir: Path | None) -> Figures:
    """Both sides go from a text to its label, with the same trained adapters and head."""
    sides = "serving:prepare", "serving:serve_ours", "peers:serve_torch"
    found = side_by_side(*sides, data_dir, CLINC, "clinc150/test.csv")
    return found | {"accuracy_change": found["ours"]["accuracy"] - found["theirs"]["accuracy"]}


def prepare(folder: Path) -> Figures:
    from edgefl_models.bundle import write_bundle
    from edgefl_models.export.peft import export_adapters
    from edgefl_models.package import load_examples
    from edgefl_models.training.trainer import Trainer

    package = package_for(MINILM_JOB, folder / "train.csv")
    examples = load_examples(package, folder / "train.csv")
    weights, _ = Trainer(package, threads=THREADS).train(
        package.initial_weights(0), examples, seed=0, progress=0.0, steps=TRAINING_STEPS
    )
    (folder / "bundle").mkdir()
    write_bundle(package, weights, folder / "bundle")
    export_adapters(package, weights, folder / "adapters")
    return {"model": package.spec.model.name, "threads": THREADS}


def time_and_score(answer: Callable[[str], object], folder: Path) -> Figures:
    table = read_table(folder / "test.csv", text=("text", "label"))
    texts, labels = list(table.text["text"]), list(table.text["label"])
    queries = texts[:: max(1, len(texts) // QUERIES)]
    figures = time_passes(lambda: list(map(answer, queries)), len(queries), PASSES)
    right = sum(answer(text) == label for text, label in zip(texts, labels, strict=True))
    return {**figures, "query_ms": 1000 / figures["per_second"], "accuracy": right / len(texts)}


def serve_ours(folder: Path) -> Figures:
    from edgefl_models.serving import Predictor

    predictor = Predictor(folder / "bundle", threads=THREADS)
    return time_and_score(lambda text: predictor.predict([{"text": text}])[0]["prediction"], folder)
