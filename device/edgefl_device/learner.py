"""One device's data, and the training that it has the workshop do."""

import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from edgefl.codecs import PayloadError
from edgefl.job import Job
from edgefl.privacy.ledger import Ledger, Spent
from edgefl.rounds.device_state import Contribution, Train
from edgefl.rounds.strategy import Strategy
from edgefl.seeds import derive_seed
from edgefl.training.local import train_round, training_examples
from edgefl_device.accounts import Accounts, Declined
from edgefl_device.training_thread import TrainingThread
from edgefl_models.errors import EdgeflError
from edgefl_models.examples import Examples
from edgefl_models.package import ModelPackage
from edgefl_models.weights import Weights


class DataSource(NamedTuple):
    """`min_training_s` and `spoil` let a simulation stand in for a slow or a bad device.

    `spoil` takes a round's first weights, its trained ones and its seed, and gives those to send.
    """

    path: Path
    training_thread: TrainingThread
    min_training_s: float = 0.0
    spoil: Callable[[Weights, Weights, int], Weights] | None = None


class TrainingResult(NamedTuple):
    """What a survey of the data, or a round of training, came to.

    `rows` is for the owner, and `told_rows` for the gateway. `abstains` says why privacy keeps
    the device from training.
    """

    trained: bool
    rows: int = 0
    skipped: tuple[tuple[str, int], ...] = ()
    contribution: Contribution | None = None
    error: Exception | None = None
    examples_per_s: int | None = None
    learner: object = None
    told_rows: int = 0
    abstains: str = ""


class Learner:
    def __init__(
        self,
        name: str,
        job: Job,
        package: ModelPackage,
        package_hash: bytes,
        method: Strategy,
        source: DataSource,
        accounts: Accounts,
        post: Callable[[TrainingResult], None],
    ) -> None:
        self.path = source.path
        self._name, self._job, self._package, self._method = name, job, package, method
        self._source, self._post, self._package_hash = source, post, package_hash
        self._accounts = accounts
        self._loaded: tuple[object, Examples] | None = None

    def start(self, order: Train | None) -> None:
        """Without an order, only finds out whether the device can train."""
        min_s = self._source.min_training_s if order else 0.0
        not_before = time.monotonic() + min_s

        def task() -> None:
            try:
                with self._accounts.ledger() as ledger:
                    outcome = self._work(order, ledger)
            except Declined as why:
                outcome = TrainingResult(order is not None, abstains=f"it does not train: {why}")
            except Exception as error:  # the device's loop decides whether it is fatal
                outcome = TrainingResult(order is not None, error=error)
            timer = threading.Timer(
                not_before - time.monotonic(), self._post, [outcome._replace(learner=self)]
            )
            timer.daemon = True
            timer.start()

        self._source.training_thread.submit(task)

    def _work(self, order: Train | None, ledger: Ledger | None) -> TrainingResult:
        try:
            examples = self._examples()
        except (FileNotFoundError, EdgeflError):
            examples = self._examples()  # a folder's oldest file may have been dropped just now
        self._prepare()
        outcome = TrainingResult(order is not None, len(examples), tuple(examples.skipped.items()))
        if not examples:
            return outcome
        try:
            if ledger:
                ledger.count_once(len(examples))
            if order is None:
                return outcome._replace(told_rows=ledger.records if ledger else len(examples))
            return self._train(order, examples, ledger, outcome)
        except Spent as why:
            return self._abstain(order, outcome._replace(abstains=f"it trains no more: {why}"))

    def _prepare(self) -> None:
        self._source.training_thread.trainer(self._package, self._package_hash)

    def _abstain(self, order: Train | None, outcome: TrainingResult) -> TrainingResult:
        """Sends no change, at the least weight. Silence could leave a round short of its quorum."""
        if order:
            unchanged = self._method.device.model(order.weights, order.memory)
            contribution = order.contribution(self._method, unchanged, 1, None)
            outcome = outcome._replace(contribution=contribution)
        return outcome._replace(told_rows=1)

    def _train(
        self, order: Train, examples: Examples, ledger: Ledger | None, outcome: TrainingResult
    ) -> TrainingResult:
        if ledger is None:
            self._accounts.note_unprotected()
        done, started = order.call.base.round, time.monotonic()
        seed = derive_seed(self._job.seed, self._name, done + 1)
        first = self._method.device.model(order.weights, order.memory)
        trainer = self._source.training_thread.trainer(self._package, self._package_hash)
        weights, loss = train_round(
            self._job,
            trainer,
            first,
            examples,
            ledger,
            done=done,
            seed=secrets.randbits(56) if order.fresh_draws else seed,
        )
        if self._source.spoil:
            weights = self._source.spoil(first, weights, seed)
        weights = weights | self._method.summary(trainer, examples, seed)
        rows = ledger.records if ledger else len(examples)
        try:
            contribution = order.contribution(self._method, weights, rows, loss)
        except PayloadError as error:
            raise EdgeflError(f"Training diverged: {error}. Lower train.lr.") from error
        speed = self._speed(self._job.train.steps, examples, started)
        return outcome._replace(contribution=contribution, examples_per_s=speed, told_rows=rows)

    def _speed(self, steps: int, examples: Examples, started: float) -> int:
        """In examples a second."""
        seen = steps * min(self._job.train.batch, len(examples))
        return round(seen / (time.monotonic() - started))

    def _examples(self) -> Examples:
        path = self.path
        files = sorted(path.rglob("*")) if path.is_dir() else [path]
        stamp = [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        if self._loaded is None or self._loaded[0] != stamp:
            self._loaded = None  # so that two copies are never held
            self._loaded = stamp, training_examples(self._job, self._package, path)
        return self._loaded[1]
