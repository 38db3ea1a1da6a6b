"""A real fleet releases MiniLM after every round, while an application keeps asking."""

import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import msgspec

from edgefl.bench.memory import peak_mb, resident_mb
from edgefl.bench.workloads import MINILM, copy_data
from edgefl.harness.brokers import LOOPBACK, Broker, free_port, installed
from edgefl.harness.processes import Child
from edgefl.simulation.fleet import EDGEFL, edgefl
from edgefl_models.errors import EdgeflError

SWITCHES = 20
PAUSE_S = 0.02
SETTLE_S = 5.0
PATIENCE_S = 900.0

_JOB = f"""
rounds = 1000
data = {{ task = "classify", inputs = ["text"], target = "label", max_tokens = 32 }}
model = {{ name = "{MINILM}" }}
train = {{ steps = 1, batch = 4 }}
round = {{ release_every = 1, quorum = 1 }}
"""
_REQUEST = b'[{"text": "can you tell me if it is going to rain in the garden today"}]'


class Application(threading.Thread):
    """Asks over one connection. From its first answer on, anything but an answer is a failure."""

    def __init__(self, port: int) -> None:
        super().__init__(daemon=True)
        self.port, self.stop = port, threading.Event()
        self.releases: set[int] = set()
        self.seconds: list[float] = []
        self.failures = 0

    def run(self) -> None:
        with closing(HTTPConnection(LOOPBACK, self.port, timeout=10)) as connection:
            while not self.stop.wait(PAUSE_S):
                began = time.perf_counter()
                try:
                    self.releases.add(_ask(connection))
                    self.seconds.append(time.perf_counter() - began)
                except (OSError, HTTPException, KeyError):
                    self.failures += bool(self.releases)
                    connection.close()

    def figures(self) -> dict[str, Any]:
        return {
            "switches": len(self.releases) - 1,
            "requests": len(self.seconds) + self.failures,
            "failed_requests": self.failures,
            "median_ms": 1000 * statistics.median(self.seconds),
            "slowest_ms": 1000 * max(self.seconds),
        }


def _ask(connection: HTTPConnection) -> int:
    connection.request("POST", "/predict", _REQUEST, {"Content-Type": "application/json"})
    return int(msgspec.json.decode(connection.getresponse().read())["release"])


class _Site(ExitStack):
    def found(self, data_dir: Path | None) -> None:
        self.folder = folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.children: list[Child] = []
        broker = self.enter_context(Broker("mosquitto" if installed("mosquitto") else "embedded"))
        self.data = copy_data(data_dir, {"train.csv": "clinc150/train.csv"}, folder)
        (folder / "job.toml").write_text(_JOB)
        edgefl(
            *("gateway", "init", folder / "gateway", "--job", folder / "job.toml"),
            *("--broker", broker.url, "--sample", folder / "train.csv"),
        )
        self.start("gateway", "run", "gateway")
        for name in ("trainer", "apart", "alone"):
            token = edgefl("gateway", "invite", folder / "gateway", name)
            edgefl("device", "enrol", folder / name, token.strip())

    def start(self, program: str, command: str, name: str, *options: object) -> Child:
        arguments = map(str, (program, command, self.folder / name, *options))
        child = Child([*EDGEFL, *arguments], log=self.folder / f"{name}-{command}.log")
        self.children.append(self.enter_context(child))
        return child

    def wait(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            for child in self.children:
                if child.process.poll() is not None or time.monotonic() > deadline:
                    raise EdgeflError(f"The fleet stopped or is stuck:\n{child.last_words()}")
            time.sleep(0.2)


def measure_switching(data_dir: Path | None) -> dict[str, Any]:
    """One device runs `serve --follow` alone; another runs `run` and `serve` apart."""
    with _Site() as site:
        site.found(data_dir)
        applications = alone, apart = Application(free_port()), Application(free_port())
        both = site.start("device", "serve", "alone", "--follow", "--http", alone.port).process.pid
        serve = site.start("device", "serve", "apart", "--http", apart.port).process.pid
        run = site.start("device", "run", "apart").process.pid
        trainer = site.start(
            "device", "run", "trainer", "--data", site.folder / "train.csv", "--threads", 1
        )
        for application in applications:
            application.start()
            site.callback(application.stop.set)
        site.wait(lambda: all(len(each.releases) > SWITCHES for each in applications))
        trainer.stop()
        time.sleep(SETTLE_S)
        return {
            "data": site.data,
            "serve_follow": {**alone.figures(), **_memory(both)},
            "serve": {**apart.figures(), **_memory(serve)},
            "run_without_data": _memory(run),
            "serve_and_run_mb": resident_mb([serve, run]),
        }


def _memory(pid: int) -> dict[str, float]:
    return {"steady_mb": resident_mb([pid]), "peak_mb": peak_mb(pid)}
