"""Runs trials in several processes, none of which outlives the audit."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import fmean

from edgefl.audit.activations.findings import DefenceTrial
from edgefl.audit.activations.trial import Pace, TrialOrder, TrialRunner
from edgefl.audit.rows import Rows
from edgefl.job import Job
from edgefl.simulation.settings import SimulateSettings
from edgefl_models.errors import EdgeflError
from edgefl_models.scores import Score

MAX_BY_DEFAULT = 4  # each holds the whole model

_runner: TrialRunner  # of a worker


class Workers:
    """A pool of processes that run trials. With one worker, they run in this process."""

    def __init__(self, own: TrialRunner, job: Job, rows: Rows) -> None:
        self._own, self._pool = own, None
        default = min(MAX_BY_DEFAULT, os.cpu_count() or 1)
        self._count = count = SimulateSettings.of(job).workers or default
        if count > 1:
            context = multiprocessing.get_context("spawn")
            watched, self._lifeline = context.Pipe(duplex=False)
            arguments = watched, job, own.package.folder, rows
            self._pool = ProcessPoolExecutor(count, context, _start, arguments)

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._pool:
            self._lifeline.close()
            self._pool.shutdown()
        if isinstance(error, BrokenProcessPool):
            raise EdgeflError(
                "A worker of the audit died, perhaps for want of memory. Set simulate.workers to 1."
            ) from error

    def pace(self) -> tuple[Pace, Score]:
        """With all at work, as cores that share a cache slow each other."""
        if not self._pool:
            return self._own.pace()
        futures = [self._pool.submit(_pace) for _ in range(self._count)]
        paces, scores = zip(*(future.result() for future in futures), strict=True)
        return Pace(*map(fmean, zip(*paces, strict=True))), scores[0]

    def run(self, orders: Sequence[TrialOrder]) -> Iterator[tuple[TrialOrder, DefenceTrial | str]]:
        """Each as it ends."""
        if not self._pool:
            return ((order, self._own.run(order)) for order in orders)
        futures = {self._pool.submit(_run, order): order for order in orders}
        return ((futures[future], future.result()) for future in as_completed(futures))


def _start(lifeline: Connection, job: Job, package_folder: Path, rows: Rows) -> None:
    def end_with_the_audit() -> None:
        lifeline.poll(None)
        os._exit(0)

    global _runner
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_the_audit, daemon=True).start()
    _runner = TrialRunner(job, package_folder, rows)


def _run(order: TrialOrder) -> DefenceTrial | str:
    return _runner.run(order)


def _pace() -> tuple[Pace, Score]:
    return _runner.pace()
