"""Which labels a classifier takes for which, and the examples that it is most wrong about."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np

from edgefl_models.data import Table
from edgefl_models.data.media import INLINE, MEDIA
from edgefl_models.examples import Examples, Indexes, subset
from edgefl_models.graphs import Engine
from edgefl_models.spec import GRAPH_FILE
from edgefl_models.tasks.classify import Classify
from edgefl_models.tasks.logits import log_softmax

MAX_EXAMPLES = 20_000
MAX_LABELS = 16
MISTAKES = 10
SHOWN_COLUMNS, SHOWN_CHARACTERS, SHOWN_PIXELS = 6, 200, 64


def mistakes_of(
    task: Classify, engine: Engine, test: Path, *, quotes: bool
) -> list[dict[str, Any]]:
    """As the plots of a report. Without `quotes`, they hold nothing of any single example."""
    table, labels = task.read(test), task.spec.labels
    column, places = table.text[task.target], {label: n for n, label in enumerate(labels)}
    classes = np.array([places.get(label, -1) for label in column.values])[column.codes]
    usable = table.filled(task.spec.inputs) & (classes >= 0)
    examples = subset(task.select(table, usable, lambda rows: rows, {}), MAX_EXAMPLES)
    parts = []
    for batch in examples.batches(task.scoring_batch):
        chances, rows = log_softmax(engine.run(GRAPH_FILE, batch)[0]), batch["target"]
        of_truth = chances[np.arange(len(rows)), classes[rows]]
        parts.append((classes[rows], chances.argmax(1), np.exp(chances.max(1)), of_truth))
    true, given, confidence, of_truth = map(np.concatenate, zip(*parts, strict=True))
    wrong = np.flatnonzero(true != given)
    worst = [
        {
            "true": labels[true[at]],
            "predicted": labels[given[at]],
            "confidence": round(float(confidence[at]), 3),
            **_shown(task, table, examples, at),
        }
        for at in wrong[of_truth[wrong].argsort(kind="stable")][: MISTAKES * quotes]
    ]
    mistakes = [{"kind": "mistakes", "examples": worst}] if worst else []
    return [_confusion(labels, true, given), *mistakes]


def _confusion(labels: tuple[str, ...], true: Indexes, given: Indexes) -> dict[str, Any]:
    """Of many labels, those in most mistakes. A last row and column then sum up the others."""
    errors = np.bincount([*true[true != given], *given[true != given]], minlength=len(labels))
    kept = np.sort(np.argsort(-errors, kind="stable")[:MAX_LABELS])
    places = np.full(len(labels), len(kept))
    places[kept] = np.arange(len(kept))
    counts = np.zeros((places.max() + 1,) * 2, int)
    np.add.at(counts, (places[true], places[given]), 1)
    return {"kind": "confusion", "labels": [labels[n] for n in kept], "counts": counts.tolist()}


def _shown(task: Classify, table: Table, examples: Examples, index: int) -> dict[str, str]:
    batch, spec = examples.take(np.array([index]), None), task.spec
    row, names = int(batch["target"][0]), spec.inputs[:SHOWN_COLUMNS]
    cells = [table.text[n][row] if n in table.text else f"{table.numbers[n][row]:g}" for n in names]
    if spec.modality in MEDIA:
        text = "" if cells[0].startswith(INLINE) else "/".join(Path(cells[0]).parts[-2:])
    elif task.modality.reads_tokens:
        text = " | ".join(cells)
    else:
        text = ", ".join(f"{name} {cell}" for name, cell in zip(names, cells, strict=True))
        text = f"The window at row {row}: {text}" if spec.data.window else text
    text = text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}..."
    return {"input": text} | (
        {"jpeg": _jpeg(batch["values"][0])} if spec.modality == "image" else {}
    )


def _jpeg(values: Any) -> str:
    from PIL import Image

    picture = Image.fromarray((values * 255).round().astype(np.uint8))
    picture.resize((SHOWN_PIXELS, SHOWN_PIXELS)).save(file := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()
