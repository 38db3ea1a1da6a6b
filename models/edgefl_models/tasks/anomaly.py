"""Raising an alarm where readings are unlike the normal ones, which are all that it learns from."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from edgefl_models.data import Columns, Table
from edgefl_models.data.numbers import is_number, value_of
from edgefl_models.errors import EdgeflError
from edgefl_models.examples import Batch, Examples, Indexes, reordered, subset
from edgefl_models.graphs import Engine
from edgefl_models.modalities.base import TARGET_ROWS
from edgefl_models.modalities.windows import Cut
from edgefl_models.scores import Metrics, Score
from edgefl_models.spec import GRAPH_FILE, ModelSpec
from edgefl_models.tasks.base import Answer
from edgefl_models.tasks.doubts import Doubt, InputCheck
from edgefl_models.tasks.metrics import bootstrapped
from edgefl_models.tasks.normal import DEVICE_SCALING, NORMAL, WHOLE_DEVICE, Normal, Normals
from edgefl_models.tasks.thresholds import SIGNS, Doubles, Threshold
from edgefl_models.tasks.unlabelled import UnlabelledTask

SMALLEST_WINDOW = 8
RECENT_ROWS = 12
NAMED_COLUMNS = 3
NAMED_SHARE = 0.1  # of the squared score
PADDING_POWER = 8  # of the share of a window that is there: the model errs on padding
# A threshold is fitted to stretches of this many windows in a row, so that they share their rows.
STRETCH_WINDOWS = 16
FEWEST_STRETCHES, STRETCHES_A_SERIES, STRETCHES_A_DEVICE = 4, 32, 256
NORMAL_WORDS = frozenset({"false", "no", "normal", "ok", "good", "healthy"})
UNKNOWN, USUAL, FAULT = -1, 0, 1  # a row's target
NOT_CALIBRATED = "The device's normal rows are unknown, so the fleet's threshold applies."

Thresholds = dict[Normal | None, Threshold]


def recent_rows(window: int) -> int:
    """How many of a window's rows are predicted from the others."""
    return min(RECENT_ROWS, 3 * window // 8)


class Anomaly(UnlabelledTask):
    """Anomaly detection, scored by the area under the ROC curve, or without labels by its loss."""

    head = "edgefl_models.tasks.heads.series:SurpriseNetwork"
    default_target = tuning_name = "anomaly"

    def __init__(self, spec: ModelSpec, folder: Path) -> None:
        super().__init__(spec, folder)
        self._served_thresholds: Thresholds = {}  # `answer` only ever runs one bundle's weights

    @property
    def cut(self) -> Cut:
        return super().cut._replace(partial=True)

    def resolve_columns(self, sample: Path | None) -> ModelSpec:
        spec = super().resolve_columns(sample)
        if (window := spec.data.window or 0) < SMALLEST_WINDOW:
            raise EdgeflError(
                f"data.window is {window}. For anomaly, give {SMALLEST_WINDOW} or more."
            )
        return spec

    def columns(self) -> Columns:
        return with_fault_marks(self.input_columns(), self.target)

    def examples(self, table: Table) -> Examples:
        """Training takes the normal rows. A score takes every row, as `predict` does."""
        targets, (usual, skipped) = self.targets(table), self._usual_rows(table)
        if table.growing:
            windows = self.modality.windows(table, usual, self.cut)
        else:
            windows, _ = self.modality.questions(table, self.cut)
        windows = self.scaled(table, windows, usual)

        def take(indexes: Indexes, random: np.random.Generator | None) -> Batch:
            batch = windows.take(indexes, random)
            return batch | {"target": targets[batch[TARGET_ROWS]]}

        return Examples(len(windows), take, skipped if table.growing else {})

    def normal_columns(self) -> Columns:
        """With any marks of faults, as those rows are not normal."""
        return self.columns()

    def normals_of(self, table: Table) -> Normals:
        """With stretches of their rows. A series that has too few is left out."""
        (usual, _), series = self._usual_rows(table), self._series(table)
        cut = Cut(self.span + STRETCH_WINDOWS - 1, STRETCH_WINDOWS)
        stretches = self.modality.windows(table, usual, cut)
        if len(stretches) < FEWEST_STRETCHES:
            needed = cut.size + (FEWEST_STRETCHES - 1) * cut.stride
            where = f"{table.place(0)}: " if table.rows else ""
            raise EdgeflError(f"{where}a threshold needs {needed} normal rows in a row. Give more.")
        owners = np.concatenate([series.codes[b[TARGET_ROWS]] for b in stretches.batches(256)])
        normals = {}
        for name, normal in self._scalings(table, series, usual).items():
            own, most = stretches, STRETCHES_A_DEVICE
            if name != WHOLE_DEVICE:
                own = reordered(stretches, np.flatnonzero(owners == series.values.index(name)))
                most = max(STRETCHES_A_SERIES, most // len(series.values))
            if len(own) >= FEWEST_STRETCHES:
                kept = next(subset(own, most).batches(most))["values"]
                normals[name] = dataclasses.replace(normal, stretches=kept)
        return normals

    def answer(self, engine: Engine, batch: Batch) -> Answer:
        (parts,), _ = self._parts(engine, batch, self._served_thresholds)
        squared, order = float(parts.sum()), np.argsort(-parts, kind="stable")[:NAMED_COLUMNS]
        named = [at for at in order if parts[at] > NAMED_SHARE * squared] or order[:1]
        return {
            "prediction": squared > 1,
            "anomaly_score": squared**0.5,
            "columns": [self.spec.inputs[at] for at in named],
        }

    def doubt(self, check: InputCheck, batch: Batch) -> Doubt:
        """Earlier rows' empty cells weaken the score too. Padding is none of them."""
        (window,) = batch["values"]
        doubt, begun = check.numbers(window[-1]), window[np.isnan(window).all(1).argmin() :]
        if not doubt.warnings:
            doubt = check.numbers(begun)
        if NORMAL in batch and batch[NORMAL][0] is None:
            return doubt._replace(warnings=[*doubt.warnings, NOT_CALIBRATED])
        return doubt

    def score(self, engine: Engine, batches: Iterable[Batch]) -> Score:
        thresholds: Thresholds = {}
        results, has_thresholds = [], True
        for batch in batches:
            parts, losses = self._parts(engine, batch, thresholds)
            results.append((np.sqrt(parts.sum(1)), losses, batch["target"]))
            has_thresholds &= all(not n or n.stretches is not None for n in batch.get(NORMAL, ()))
        scores, losses, targets = map(np.concatenate, zip(*results, strict=True))
        has_faults = has_thresholds and {USUAL, FAULT} <= set(targets.tolist())
        is_usual = targets == USUAL if has_faults else targets != FAULT
        is_usual |= not is_usual.any()

        def measure(at: Indexes) -> Metrics:
            usual, faults = at[is_usual[at]], at[targets[at] == FAULT]
            metrics = detection(scores[usual], scores[faults]) if has_faults else {}
            metrics["loss"] = _mean(losses[usual])
            if has_thresholds:
                metrics["false_alarm_rate"] = _mean(scores[usual] > 1)
            return metrics

        always = np.full(len(scores), 2.0)
        baselines = detection(always[is_usual], always[targets == FAULT]) if has_faults else {}
        return bootstrapped(measure, len(scores), baselines, block=self.span)

    def targets(self, table: Table) -> NDArray[np.int64]:
        return fault_marks(table, self.target)

    def _usual_rows(self, table: Table) -> tuple[NDArray[np.bool_], dict[str, int]]:
        (usable, skipped), faults = self.learnable_rows(table), self.targets(table) == FAULT
        return usable & ~faults, skipped | {"marked as a fault": int((usable & faults).sum())}

    def _parts(
        self, engine: Engine, batch: Batch, thresholds: Thresholds
    ) -> tuple[Doubles, NDArray[np.float32]]:
        """Each column's part of each window's squared score, and the model's losses."""
        signs, losses = engine.run(GRAPH_FILE, batch)
        normals = batch.get(NORMAL, [None] * len(signs))
        for normal in set(normals) - thresholds.keys():
            thresholds[normal] = self._threshold(engine, normal)
        each = zip(normals, signs, self._trust(batch["values"]), strict=True)
        return np.array([thresholds[normal].parts(*rest) for normal, *rest in each]), losses

    def _trust(self, values: NDArray[np.float32]) -> Doubles:
        """How far each sign counts. The errors need every row, and the level only enough of them.

        An empty cell holds its column's mean in the window, which raises no alarm of the level.
        """
        present = ~np.isnan(values)
        if present.all():
            return np.ones((len(values), 1))
        recent = present[:, -recent_rows(self.span) :]
        level = (present.sum(1) / recent.shape[1]).clip(max=1) ** PADDING_POWER * recent.any(1)
        errors = (recent.mean(1) * present.mean((1, 2))[:, None]) ** PADDING_POWER
        return np.concatenate([level if name == "level" else errors for name in SIGNS], 1)

    def _threshold(self, engine: Engine, normal: Normal | None) -> Threshold:
        if normal is None or normal.stretches is None:
            return Threshold.of_fleet(len(SIGNS) * len(self.spec.inputs))
        assert self.spec.input_scaling and DEVICE_SCALING in self.spec.features
        signs = []
        for stretch in normal.in_fleet_units(normal.stretches, self.spec.input_scaling):
            windows = sliding_window_view(stretch, self.span, axis=0).swapaxes(1, 2).copy()
            signs.append(engine.run(GRAPH_FILE, {"values": windows})[0])
        return Threshold.fit(np.concatenate(signs, dtype=np.float64))


def with_fault_marks(inputs: Columns, target: str) -> Columns:
    return inputs._replace(text=(*inputs.text, target), optional=(*inputs.optional, target))


def fault_marks(table: Table, target: str) -> NDArray[np.int64]:
    if (column := table.text.get(target)) is None:
        return np.full(table.rows, UNKNOWN)
    return np.array(list(map(target_of, column.values)), np.int64)[column.codes]


def target_of(cell: str) -> int:
    """Any word but a few, and any number but 0, marks a fault."""
    if not (cell := cell.strip().lower()) or cell in ("nan", "na", "n/a", "null"):
        return UNKNOWN
    return USUAL if cell in NORMAL_WORDS or (is_number(cell) and not value_of(cell)) else FAULT


def detection(usual: Doubles, faults: Doubles) -> Metrics:
    """From the anomaly scores of normal rows and of faults. Every row counts by itself."""
    ordered = np.sort(usual)
    below = (ordered.searchsorted(faults, "left") + ordered.searchsorted(faults, "right")) / 2
    found, false = int((faults > 1).sum()), int((usual > 1).sum())
    return {
        "auc": _mean(below / max(1, len(usual))),
        "f1": 2 * found / max(1, found + false + len(faults)),
        "recall": _mean(faults > 1),
        "false_alarm_rate": _mean(usual > 1),
    }


def _mean(values: NDArray[np.generic]) -> float:
    return float(values.sum() / max(1, len(values)))
