"""One device's data, and the training that it has the workshop do."""

import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from edgefl.codecs import PayloadError
from edgefl.job import Job
from edgefl.methods.method import Method
from edgefl.rounds.device_state import Contribution, Train
from edgefl.seeds import derive_seed
from edgefl_device.workshop import Workshop
from edgefl_models.errors import EdgeflError
from edgefl_models.examples import Examples, load_examples
from edgefl_models.kit import Kit
from edgefl_models.weights import Weights


class DataSource(NamedTuple):
    """`least_training_s` and `spoil` let a simulation stand in for a slow or a bad device.

    `spoil` takes a round's first weights, its trained ones and its seed, and gives those to send.
    """

    path: Path
    workshop: Workshop
    least_training_s: float = 0.0
    spoil: Callable[[Weights, Weights, int], Weights] | None = None


class Outcome(NamedTuple):
    """What a survey of the data, or a round of training, came to."""

    trained: bool
    rows: int = 0
    skipped: tuple[tuple[str, int], ...] = ()
    contribution: Contribution | None = None
    error: Exception | None = None
    examples_per_s: int | None = None
    learner: object = None


class Learner:
    def __init__(
        self,
        name: str,
        job: Job,
        kit: Kit,
        kit_hash: bytes,
        method: Method,
        source: DataSource,
        post: Callable[[Outcome], None],
    ) -> None:
        self.path = source.path
        self._name, self._job, self._kit, self._method = name, job, kit, method
        self._source, self._post, self._kit_hash = source, post, kit_hash
        self._loaded: tuple[object, Examples] | None = None

    def start(self, order: Train | None) -> None:
        """Without an order, only finds out whether the device can train."""
        least_s = self._source.least_training_s if order else 0.0
        not_before = time.monotonic() + least_s

        def task() -> None:
            try:
                outcome = self._work(order)
            except Exception as error:  # the device's loop decides whether it is fatal
                outcome = Outcome(order is not None, error=error)
            timer = threading.Timer(
                not_before - time.monotonic(), self._post, [outcome._replace(learner=self)]
            )
            timer.daemon = True
            timer.start()

        self._source.workshop.submit(task)

    def _work(self, order: Train | None) -> Outcome:
        try:
            examples = self._examples()
        except (FileNotFoundError, EdgeflError):
            examples = self._examples()  # a folder's oldest file may have been dropped just now
        trainer = self._source.workshop.trainer(self._kit, self._kit_hash)
        outcome = Outcome(order is not None, len(examples), tuple(examples.skipped.items()))
        if order is None or not examples:
            return outcome
        done, started = order.call.base.round, time.monotonic()
        seed = derive_seed(self._job.seed, self._name, done + 1)
        first = self._method.device.model(order.weights, order.memory)
        weights, loss = trainer.train(
            first,
            examples,
            seed=secrets.randbits(56) if order.fresh_draws else seed,
            progress=min(done, self._job.rounds - 1) / self._job.rounds,
        )
        if self._source.spoil:
            weights = self._source.spoil(first, weights, seed)
        try:
            contribution = order.contribution(self._method, weights, len(examples), loss)
        except PayloadError as error:
            raise EdgeflError(f"Training diverged: {error}. Lower train.lr.") from error
        seen = self._job.train.steps * min(self._job.train.batch, len(examples))
        speed = round(seen / (time.monotonic() - started))
        return outcome._replace(contribution=contribution, examples_per_s=speed)

    def _examples(self) -> Examples:
        path = self.path
        files = sorted(path.rglob("*")) if path.is_dir() else [path]
        stamp = [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        if self._loaded is None or self._loaded[0] != stamp:
            self._loaded = None  # so that two copies are never held
            self._loaded = stamp, load_examples(self._kit, path, growing=True)
        return self._loaded[1]
