"""A bundle's answers beside the truth, as the numbers from which a report draws them."""

from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from edgefl_models.examples import Examples, subset
from edgefl_models.modalities.table import TableModality
from edgefl_models.package import ModelPackage, load_examples
from edgefl_models.serving import Predictor
from edgefl_models.tasks.anomaly import FAULT, Anomaly
from edgefl_models.tasks.forecast import Forecast
from edgefl_models.tasks.regress import Regress

MAX_POINTS = 300
MAX_ROWS = 20_000
FORECAST_COLUMNS = 2

Plot = dict[str, Any]


def plots_of(package: ModelPackage, predictor: Predictor, test: Path, device: str) -> list[Plot]:
    """Each has a `kind` and a `name`. Only models of numbers have any."""
    task = package.task
    if isinstance(task, Anomaly):
        return [_alarms(task, predictor, test) | {"name": device}]
    if not (isinstance(task, Forecast | Regress) and isinstance(task.modality, TableModality)):
        return []
    examples = load_examples(package, test, task=task.using(normals={}))  # in the data's units
    if isinstance(task, Forecast):
        return _forecasts(task, predictor, examples, device)
    batch = next(subset(examples, MAX_POINTS).batches(MAX_POINTS))
    windows = batch["values"].reshape(len(batch["values"]), predictor.context, -1)
    answers = predictor.answer_windows([*windows], [""] * len(windows))
    pairs = zip(batch["target"], (answer["prediction"] for answer in answers), strict=True)
    kept = [_rounded(pair) for pair in pairs if pair[1] is not None]
    return [{"kind": "regression", "name": f"{device} {task.target}".strip(), "pairs": kept}]


def _alarms(task: Anomaly, predictor: Predictor, test: Path) -> Plot:
    """Of the first series. Where a point stands for several rows, it has their highest score."""
    table, answers = task.read(test), islice(predictor.predict_file(test), MAX_ROWS)
    scores = np.array([answer["anomaly_score"] for answer in answers])
    rows = np.arange(len(scores))
    if group := table.text.get(task.spec.data.group or ""):
        rows = rows[group.codes[rows] == group.codes[0]]
    spans, faults = np.array_split(rows, min(len(rows), MAX_POINTS)), task.targets(table) == FAULT
    return {
        "kind": "alarms",
        "rows": [int(span[0]) for span in spans],
        "scores": _rounded([scores[span].max() for span in spans]),
        "faults": [bool(faults[span].any()) for span in spans],
    }


def _forecasts(task: Forecast, predictor: Predictor, examples: Examples, device: str) -> list[Plot]:
    """The last columns in the middle window, which is chosen without a look at its error."""
    batch = examples.take(np.array([len(examples) // 2]), None)
    answer: Any = predictor.answer_windows([*batch["values"]], [""])[0]
    before = batch["values"][0, -2 * batch["target"].shape[1] :]
    return [
        {
            "kind": "forecast",
            "name": f"{device} {name}".strip(),
            "before": _rounded(before[:, at]),
            "true": _rounded(batch["target"][0, :, at]),
            **{key: _rounded(answer[key][name]) for key in ("lower", "prediction", "upper")},
        }
        for at, name in [*enumerate(task.spec.inputs)][-FORECAST_COLUMNS:]
    ]


def _rounded(values: Any) -> list[float]:
    return [float(f"{value:.6g}") for value in values]
