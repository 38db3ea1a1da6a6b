"""edgefl's side: a broker, a gateway and devices, as `simulate` starts them."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from edgefl.bench.flower import no_training
from edgefl.bench.flower.side import Contest, Mark, Meter, wait_until
from edgefl.bench.memory import peak_mb
from edgefl.harness.brokers import LOOPBACK, Broker, installed
from edgefl.methods import method_of
from edgefl.simulation.fleet import EDGEFL, Fleet
from edgefl.storage.database import Database
from edgefl.wire.messages import Step
from edgefl_models.weights import Weights

_LOOK_EVERY_S = 0.005


class EdgeflSide:
    def __init__(self, contest: Contest, folder: Path, stack: ExitStack) -> None:
        prepared = contest.prepared
        broker = stack.enter_context(Broker("mosquitto" if installed("mosquitto") else "embedded"))
        self._meter = Meter(contest, broker.port, stack)
        self.fleet = Fleet(
            folder,
            prepared.job,
            broker.url,
            {share.name: share.path for share in prepared.shares},
            sample=prepared.train,
            routes={name: f"mqtt://{LOOPBACK}:{port}" for name, port in self._meter.ports.items()},
        )
        self.fleet.found()
        stack.push(self.fleet)
        self._launcher = EDGEFL if contest.trains else [sys.executable, "-m", no_training.__name__]
        self._database = stack.enter_context(
            closing(Database(self.fleet.gateway_folder / "gateway.db"))
        )
        self._strategy = method_of(self.fleet.resolved_job()).strategy(self.fleet.package)
        self._weights: Weights = {}
        self._log = folder / "gateway.log"

    def marks(self) -> Iterator[Mark]:
        self.fleet.start_gateway()
        self._meter.start()
        for worker in range(self.fleet.worker_count):
            self.fleet.start_worker(worker, self._launcher)
        for number in range(1, self.fleet.job.rounds + 1):
            self._wait_for_commit(number)
            yield self._meter.mark(number, time.time())

    def weights(self, round_number: int) -> Weights:
        step = self._database.require("step", Step, round_number)
        before = self._weights or self._strategy.first_weights()
        self._weights = self._strategy.apply(before, step.payload)
        return self._weights

    def server_peak_mb(self) -> float:
        assert self.fleet.gateway
        return peak_mb(self.fleet.gateway.process.pid)

    def finish(self) -> None:
        """Waits until every device serves the last release."""
        wait_until(lambda: self.fleet.poll() == [] and self.fleet.done, self._log)

    def _wait_for_commit(self, number: int) -> None:
        def committed() -> bool:
            self.fleet.poll(_LOOK_EVERY_S)
            closed = self.fleet.records.get(number, {}).get("devices")
            return bool(closed) and number in self._database.sizes("step")

        wait_until(committed, self._log)
