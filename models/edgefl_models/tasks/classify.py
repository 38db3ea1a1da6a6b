"""Choosing one of the job's labels."""

from collections.abc import Iterable, Iterator

import numpy as np
from msgspec.structs import replace

from edgefl_models.data import Columns, Table
from edgefl_models.errors import EdgeflError
from edgefl_models.examples import Batch, Examples, Indexes
from edgefl_models.graphs import Engine
from edgefl_models.scores import Metrics, Score, bootstrapped
from edgefl_models.spec import GRAPH_FILE, ModelSpec
from edgefl_models.tasks.base import EMPTY_CELL, Answer
from edgefl_models.tasks.logits import log_softmax, losses
from edgefl_models.tasks.pooled import PooledTask

MAX_LABELS = 20_000


class Classify(PooledTask):
    """Classification, scored by accuracy."""

    head = "edgefl_models.tasks.heads.pooled:Classifier"

    def resolve_values(self, sample: Table | None) -> ModelSpec:
        labels = self.spec.labels
        if not labels and sample is None:
            raise EdgeflError(
                "The job has no labels. List them in data.labels, or give a file with --sample."
            )
        if not labels and sample is not None:
            labels = tuple(sorted(filter(str.strip, sample.text[self.target].values)))
        if not 2 <= len(labels) <= MAX_LABELS or len(set(labels)) < len(labels):
            raise EdgeflError(
                f'Column "{self.target}" has {len(labels)} label(s). Classifying takes 2 to '
                f"{MAX_LABELS:,}, each named once. Check data.target and data.labels."
            )
        spec = super().resolve_values(sample)
        return replace(spec, data=replace(spec.data, labels=labels))

    def columns(self) -> Columns:
        inputs = self.input_columns()
        return inputs._replace(text=tuple(dict.fromkeys([*inputs.text, self.target])), optional=())

    def examples(self, table: Table) -> Examples:
        column = table.text[self.target]
        places = {label: place for place, label in enumerate(self.spec.labels)}
        classes = np.array([places.get(label, -1) for label in column.values], np.int64)
        whole = table.filled([*self.spec.inputs, self.target])
        usable = whole & (classes >= 0)[column.codes]
        skipped = {
            EMPTY_CELL: table.rows - int(whole.sum()),
            "unknown label": int(whole.sum() - usable.sum()),
        }
        return self.select(table, usable, lambda rows: classes[column.codes[rows]], skipped)

    def predict(self, engine: Engine, table: Table) -> Iterator[Answer]:
        for batch in self.questions(table).batches(1):
            chances = np.exp(log_softmax(engine.run(GRAPH_FILE, batch)[0][0]))
            best = int(chances.argmax())
            yield {"prediction": self.spec.labels[best], "confidence": float(chances[best])}

    def score(self, engine: Engine, batches: Iterable[Batch]) -> Score:
        parts = []
        for batch in batches:
            logits, target = engine.run(GRAPH_FILE, batch)[0], batch["target"]
            parts.append((target, logits.argmax(-1), losses(logits, target)))
        true, given, loss = map(np.concatenate, zip(*parts, strict=True))

        def measure(rows: Indexes) -> Metrics:
            return _agreement(true[rows], given[rows]) | {"loss": float(loss[rows].mean())}

        counts = np.bincount(true)
        baselines = _agreement(true, np.full_like(true, counts.argmax()))
        baselines["loss"] = float(-np.log(counts[true] / len(true)).mean())
        score = bootstrapped(measure, len(true), baselines)
        found = np.bincount(true, true == given)
        score.recalls = {
            self.spec.labels[each]: float(found[each] / counts[each]) for each in np.unique(true)
        }
        return score.by(self.spec.data.metric)


def _agreement(true: Indexes, given: Indexes) -> Metrics:
    """Macro F1 is the mean over the labels that either side has."""
    size = max(true.max(), given.max()) + 1
    right = np.bincount(true, true == given, size)
    both = np.bincount(true, minlength=size) + np.bincount(given, minlength=size)
    f1 = 2 * right[both > 0] / both[both > 0]
    return {"accuracy": float(right.sum() / len(true)), "macro_f1": float(f1.mean())}
