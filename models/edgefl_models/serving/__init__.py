"""Answers from a bundle with ONNX Runtime. Nothing here imports torch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from edgefl_models.bundle import check_bundle
from edgefl_models.data import read_table
from edgefl_models.data.given_rows import table_of
from edgefl_models.errors import EdgeflError
from edgefl_models.frames import DataFrame, as_rows
from edgefl_models.graphs import Engine, made_up_input
from edgefl_models.package import ModelPackage, load_examples
from edgefl_models.scores import Score
from edgefl_models.serving.sessions import Sessions
from edgefl_models.spec import BASE_FILE, SIDE_FILE

PROBE_VALUES = 64
# A probe's error, as a share of its size. Integer kernels round differently on each kind of CPU.
FLOAT_TOLERANCE = 0.005
INTEGER_TOLERANCE = 0.1


class Predictor:
    """A bundle, loaded for prediction on ONNX Runtime. It does not import torch."""

    def __init__(self, bundle: Path | str, *, threads: int | None = None) -> None:
        self._package = ModelPackage(Path(bundle))
        check_bundle(self._package)
        self._sessions = Sessions(self._package.folder, threads)
        self._has_base = (self._package.folder / BASE_FILE).exists()
        self._is_part = (self._package.folder / SIDE_FILE).exists()
        self._task = self._package.task
        self._task.modality.load()

    @property
    def opens_paths(self) -> bool:
        """Whether a row names a file to read. Such rows must come from a trusted source."""
        return bool(self._task.input_columns().paths)

    def predict(self, rows: Iterable[Mapping[str, object]] | DataFrame) -> list[dict[str, object]]:
        """One answer for each row, or for each window of sensor readings."""
        given = as_rows("rows", rows) if hasattr(rows, "columns") else list(rows)
        table = table_of(given, self._task.input_columns(), strip=self._task.role != "decoder")
        return list(self._task.answers(self._engine(), table))

    def predict_file(self, path: Path | str) -> Iterator[dict[str, object]]:
        columns, is_prompt = self._task.input_columns(), self._task.role == "decoder"
        table = read_table(Path(path), **columns._asdict(), tidy=True, exact_json=is_prompt)
        return self._task.answers(self._engine(), table)

    def score_file(self, path: Path | str, *, most: int | None = None) -> Score:
        """Scores a file's examples one by one, as `predict` answers them.

        `most` is for a quick check: it scores a seeded random subset of that many, in batches.
        """
        examples = load_examples(self._package, Path(path))
        return self._task.evaluate(self._engine(), examples, most, None if most else 1)

    def probe(self) -> tuple[float, ...]:
        """A few outputs for fixed made-up inputs."""
        sessions, spec = self._sessions, self._package.spec
        values: list[float] = []
        for graph, names in sessions.inputs.items():
            inputs = {name: made_up_input(name, spec, sessions) for name in names}
            outputs = sessions.run(graph, inputs)[0].ravel()
            count = min(len(outputs), PROBE_VALUES // len(sessions.inputs))
            values += outputs[np.linspace(0, len(outputs) - 1, count).astype(int)].tolist()
        return tuple(values)

    def matches(self, probe: Sequence[float]) -> bool:
        """Whether another machine's probe came from this model."""
        ours, theirs = np.array(self.probe()), np.array(probe)
        if ours.shape != theirs.shape or not np.isfinite([ours, theirs]).all():
            return False
        tolerance = INTEGER_TOLERANCE if self._has_base else FLOAT_TOLERANCE
        return bool(np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(ours) + 1e-4)

    def _engine(self) -> Engine:
        if self._is_part:
            raise EdgeflError(
                f"{self._package.folder} is only a part of a split model. Ask `edgefl device "
                "predict`, or take the whole model from `edgefl gateway export`."
            )
        return self._sessions
