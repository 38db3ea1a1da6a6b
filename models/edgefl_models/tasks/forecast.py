"""Predicting each column's next rows, with an interval."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from edgefl_models.architectures import code_file
from edgefl_models.data import Table
from edgefl_models.errors import EdgeflError
from edgefl_models.examples import Batch, Examples, Indexes
from edgefl_models.graphs import Engine
from edgefl_models.scores import Metrics, Score
from edgefl_models.spec import GRAPH_FILE, ModelSpec
from edgefl_models.tasks.base import Answer
from edgefl_models.tasks.metrics import bootstrapped
from edgefl_models.tasks.unlabelled import UnlabelledTask


class Forecast(UnlabelledTask):
    """Forecasting, scored by the squared error of columns that are scaled to a spread of 1."""

    head = "edgefl_models.tasks.heads.series:Forecaster"
    default_target = None
    tuning_name = "forecast"

    @property
    def span(self) -> int:
        return self.modality.shape[0] + (self.spec.data.horizon or 0)

    def resolve_columns(self, sample: Path | None) -> ModelSpec:
        if code_file(self.spec.model.name):
            raise EdgeflError('The task forecast needs model.name "transformer" or "moe".')
        return super().resolve_columns(sample)

    @property
    def answers_by_normal(self) -> bool:
        """Each window is scaled by itself. A device's scaling only weighs the columns' errors."""
        return False

    def examples(self, table: Table) -> Examples:
        (usable, skipped), window = self.learnable_rows(table), self.cut.size
        spans = self.modality.windows(table, usable, self.cut._replace(size=self.span))
        spans = self.scaled(table, spans, usable)

        def take(indexes: Indexes, random: np.random.Generator | None) -> Batch:
            values = spans.take(indexes, random)["values"]
            return {"values": values[:, :window].copy(), "target": values[:, window:].copy()}

        return Examples(len(spans), take, skipped | spans.skipped)

    def made_up_examples(self) -> Examples:
        def take(indexes: Indexes, _: object) -> Batch:
            values = self.modality.probe_batch(len(indexes))["values"]
            future = values[:, -1:].repeat(self.span - self.cut.size, 1)
            return {"values": values, "target": future}

        return Examples(4, take)

    def answer(self, engine: Engine, batch: Batch) -> Answer:
        lower, middle, upper = (
            dict(zip(self.spec.inputs, each.T.tolist(), strict=True))
            for each in engine.run(GRAPH_FILE, batch)[0][0]
        )
        if np.isnan(batch["values"]).all():
            return {"prediction": None}
        for name, is_empty in zip(middle, np.isnan(batch["values"][0]).all(0), strict=True):
            if is_empty:
                lower[name] = middle[name] = upper[name] = None
        return {"prediction": middle, "lower": lower, "upper": upper}

    def score(self, engine: Engine, batches: Iterable[Batch]) -> Score:
        assert self.spec.input_scaling
        spread, parts = np.array(self.spec.input_scaling.spread), []
        for batch in batches:
            lower, middle, upper = engine.run(GRAPH_FILE, batch)[0].swapaxes(0, 1)
            true = batch["target"].astype(np.float64)
            errors, naive = (middle - true) / spread, (batch["values"][:, -1:] - true) / spread
            is_held = (lower <= true) & (true <= upper)
            cells = errors**2, abs(errors), is_held, naive**2, abs(naive)
            parts.append([each.mean((1, 2)) for each in cells])
        squared, absolute, held, *naive_errors = np.concatenate(parts, axis=1)

        def measure(at: Indexes) -> Metrics:
            means = (float(each[at].mean()) for each in (squared, absolute, held))
            return dict(zip(("mse", "mae", "coverage"), means, strict=True))

        baselines = dict(zip(("mse", "mae"), np.mean(naive_errors, 1).tolist(), strict=True))
        return bootstrapped(measure, len(squared), baselines, block=self.span - self.cut.size)
