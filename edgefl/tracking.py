"""Sends a simulation's learning curves to TensorBoard or MLflow."""

import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from edgefl.arguments import StrPath, as_path, check_output, dotted
from edgefl_models.errors import EdgeflError

log = logging.getLogger(__name__)


class Tracker(ABC):
    """An `on_round` callback that is also told when the run starts and ends."""

    @abstractmethod
    def start(self, job: Mapping[str, Any]) -> None:
        """Called before any training, with the job as nested dicts."""

    @abstractmethod
    def log(self, values: Mapping[str, float], step: int) -> None:
        """Stores named numbers at a round: its record's, and at the end `test_score`."""

    @abstractmethod
    def finish(self, succeeded: bool) -> None:
        """Called once after `start`, however the run ends."""

    def __call__(self, record: Mapping[str, Any]) -> None:
        self.log({key: value for key, value in record.items() if key != "round"}, record["round"])


class TensorBoard(Tracker):
    """A tracker that writes TensorBoard's event files. It needs the `tensorboard` extra.

    Args:
        folder: Where the files go. Give each run its own.
    """

    def __init__(self, folder: StrPath) -> None:
        self._folder = as_path(folder)
        self._library = _extra("tensorboardX", "tensorboard")

    def start(self, job: Mapping[str, Any]) -> None:
        check_output(self._folder, "TensorBoard's log")
        self._writer = self._library.SummaryWriter(str(self._folder.absolute()), flush_secs=5)

    def log(self, values: Mapping[str, float], step: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def finish(self, succeeded: bool) -> None:
        self._writer.close()


class MLflow(Tracker):
    """A tracker that makes an MLflow run, with the job's keys as its parameters.

    It needs the `mlflow` extra, and turns MLflow's telemetry off unless MLFLOW_DISABLE_TELEMETRY
    says otherwise. If the server fails in mid-run, it logs a warning and the training goes on.

    Args:
        uri: A tracking server's URL, or a folder. MLflow's own tools open a folder only with
            MLFLOW_ALLOW_FILE_STORE=true.
        experiment: The experiment's name. It is made if it is new.
        run_name: By default, one that MLflow picks.
    """

    def __init__(
        self, uri: StrPath, *, experiment: str = "edgefl", run_name: str | None = None
    ) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # read as it is imported
        self._library = _extra("mlflow", "mlflow")
        self._folder = None if "://" in str(uri) else as_path(uri).absolute()
        self._uri = self._folder.as_uri() if self._folder else str(uri)
        self._experiment, self._run_name = experiment, run_name
        self._run_id: str | None = None

    def start(self, job: Mapping[str, Any]) -> None:
        if self._folder:
            check_output(self._folder, "MLflow's store")
        if self._uri.startswith("file:"):
            os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        try:
            self._client = client = self._library.MlflowClient(self._uri)
            known = client.get_experiment_by_name(self._experiment)
            number = known.experiment_id if known else client.create_experiment(self._experiment)
            self._run_id = client.create_run(number, run_name=self._run_name).info.run_id
        except self._library.MlflowException as error:
            raise EdgeflError(f"MLflow cannot start a run: {error}") from error
        param = self._library.entities.Param
        given = [param(key, str(value)) for key, value in dotted(job) if value is not None]
        self._send("log_batch", params=given)

    def log(self, values: Mapping[str, float], step: int) -> None:
        metric, now_ms = self._library.entities.Metric, time.time_ns() // 10**6
        self._send("log_batch", metrics=[metric(*each, now_ms, step) for each in values.items()])

    def finish(self, succeeded: bool) -> None:
        self._send("set_terminated", status="FINISHED" if succeeded else "FAILED")

    def _send(self, request: str, **arguments: object) -> None:
        try:
            if self._run_id:
                getattr(self._client, request)(self._run_id, **arguments)
        except self._library.MlflowException as error:
            self._run_id = None
            log.warning("MLflow gets no more of this run: %s", error)


def _extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise EdgeflError(f"{error}. Run: pip install 'edgefl[{extra}]'") from error
