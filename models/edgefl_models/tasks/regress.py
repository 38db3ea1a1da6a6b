"""Predicting a number."""

from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edgefl_models.data import Columns, Table
from edgefl_models.examples import Batch, Examples
from edgefl_models.graphs import Engine
from edgefl_models.modalities.series import LAST_ROW
from edgefl_models.modalities.table import column_scaling
from edgefl_models.scores import Metrics, Score
from edgefl_models.spec import GRAPH_FILE, ModelSpec
from edgefl_models.tasks.base import EMPTY_CELL, Answer
from edgefl_models.tasks.metrics import bootstrapped
from edgefl_models.tasks.pooled import PooledTask
from edgefl_models.tuning import TUNING

MANY_SENSORS = 8


class Regress(PooledTask):
    """Regression, scored by its error."""

    head = "edgefl_models.tasks.heads.pooled:Regressor"

    def resolve_values(self, sample: Table | None) -> ModelSpec:
        scaling = column_scaling(sample, (self.target,))
        spec = super().resolve_values(sample)
        # Written out, as a spec that names no metric is scored by Pearson's correlation.
        data = replace(spec.data, metric=spec.data.metric or next(iter(self.metrics), None))
        features = dict(spec.features)
        if LAST_ROW in features:
            is_life = sample and len(spec.inputs) >= MANY_SENSORS and self._runs_down(sample)
            features[TUNING] = "remaining-life" if is_life else "trends"
        return replace(spec, data=data, target_scaling=scaling, features=features)

    def _runs_down(self, sample: Table) -> bool:
        """Whether the target often falls from one row to the next, and hardly ever rises."""
        target = sample.numbers[self.target]
        if group := sample.text.get(self.spec.data.group or ""):
            target = target[np.argsort(group.codes, kind="stable")]
        falls, rises = (int((sign * np.diff(target) > 0).sum()) for sign in (-1, 1))
        return falls > max(sample.rows / 4, 10 * rises)

    def columns(self) -> Columns:
        inputs = self.input_columns()
        return inputs._replace(numbers=(*inputs.numbers, self.target), optional=())

    def examples(self, table: Table) -> Examples:
        usable = table.filled([*self.spec.inputs, self.target])
        skipped = {EMPTY_CELL: table.rows - int(usable.sum())}
        return self.select(table, usable, table.numbers[self.target].__getitem__, skipped)

    def answer(self, engine: Engine, batch: Batch) -> Answer:
        return {"prediction": float(engine.run(GRAPH_FILE, batch)[0][0])}

    def score(self, engine: Engine, batches: Iterable[Batch]) -> Score:
        pairs = [(engine.run(GRAPH_FILE, batch)[0], batch["target"]) for batch in batches]
        predicted, true = np.concatenate(pairs, axis=1, dtype=np.float64)
        baselines = _closeness(np.full_like(true, true.mean()), true)
        score = bootstrapped(lambda at: _closeness(predicted[at], true[at]), len(true), baselines)
        return score.by(self.spec.data.metric)


def _closeness(predicted: NDArray[np.float64], true: NDArray[np.float64]) -> Metrics:
    varies = np.ptp(predicted) != 0 and np.ptp(true) != 0
    errors = np.abs(predicted - true)
    return {
        "pearson": float(np.corrcoef(predicted, true)[0, 1]) if varies else 0.0,
        "rmse": float(np.sqrt(np.mean(errors**2))),
        "mae": float(errors.mean()),
    }
