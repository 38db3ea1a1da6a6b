"""What a device that only serves costs, and whether releases ever cost it a request."""

import statistics
import subprocess
import sys
import threading
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from importlib.metadata import files, packages_distributions
from pathlib import Path

import msgspec

from benchmarks.site import site_with
from edgefl.bench import Figures
from edgefl.bench.measuring import peak_mb, resident_mb
from edgefl.bench.reference_jobs import UNMASKED
from edgefl.bench.workloads import CLINC, MINILM_JOB
from edgefl.harness.brokers import LOOPBACK, free_port
from edgefl.simulation.fleet import EDGEFL

STARTS = 5

_LIST_IMPORTS = """
import contextlib, io, sys
del sys.path[0]
before = set(sys.modules)
import edgefl.cli, edgefl_device.agent, edgefl_device.enrolment, edgefl_device.serving.program
import edgefl_device.doctor.checks, edgefl_device.doctor.fleet
with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
    edgefl.cli.app(["device", "serve", "--threads", "1", "--help"])
print(*{name.partition(".")[0] for name in sys.modules.keys() - before})
"""

SWITCHES = 20
PAUSE_S = 0.02
IDLE_S = 5.0
JOB = f"rounds=1000 {MINILM_JOB} train.steps=1 train.batch=4 round.release_every=1 round.quorum=1"
_REQUEST = b'[{"text": "can you tell me if it is going to rain in the garden today"}]'


def measure_boards(data_dir: Path | None) -> Figures:
    return measure_footprint() | measure_switching(data_dir)


def serving_distributions() -> set[str]:
    """What a device imports to enrol, follow releases and serve."""
    done = subprocess.run(
        [sys.executable, "-c", _LIST_IMPORTS], capture_output=True, text=True, check=True
    )
    owners = packages_distributions()
    names = (name for module in done.stdout.split() for name in owners.get(module, ()))
    return {name.lower().replace("_", "-") for name in names}


def measure_footprint() -> Figures:
    paths = (Path(str(each.locate())) for n in serving_distributions() for each in files(n) or ())
    help_s = _quickest([*EDGEFL, "--help"])
    torch_s = _quickest([sys.executable, "-I", "-c", "import torch"])
    return {
        "installed_mb": sum(path.stat().st_size for path in paths if path.exists()) / 1e6,
        "help_s": help_s,
        "import_torch_s": torch_s,
        "help_ratio": help_s / torch_s,
    }


def _quickest(command: list[str]) -> float:
    seconds = []
    for _ in range(STARTS):
        began = time.perf_counter()
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        seconds.append(time.perf_counter() - began)
    return min(seconds)


class Application(threading.Thread):
    """A client that keeps asking. From its first answer on, anything else is a failure."""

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

    def figures(self) -> Figures:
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


def measure_switching(data_dir: Path | None) -> Figures:
    """One device runs `serve --follow` alone; another runs `run` and `serve` apart."""
    with site_with(data_dir, CLINC) as site:

        def serving(name: str, *options: object) -> int:
            command = *EDGEFL, "device", "serve", site.folder / name, *options
            return site.launch(f"{name}-serve", command).process.pid

        site.data["trainer"] = sample = site.folder / "train.csv"
        site.create(f"{JOB} {UNMASKED}", sample, serving=("apart", "alone"))
        site.start_all()
        applications = alone, apart = Application(free_port()), Application(free_port())
        both = serving("alone", "--follow", "--http", alone.port)
        serve, run = serving("apart", "--http", apart.port), site.start("apart").process.pid
        for application in applications:
            application.start()
            site.callback(application.stop.set)
        site.wait(lambda: all(len(each.releases) > SWITCHES for each in applications), 0.2)
        site.running["trainer"].stop()
        time.sleep(IDLE_S)
        return {
            "data": site.source,
            "serve_follow": {**alone.figures(), **_memory(both)},
            "serve": {**apart.figures(), **_memory(serve)},
            "run_without_data": _memory(run),
            "serve_and_run_mb": resident_mb([serve, run]),
        }


def _memory(pid: int) -> dict[str, float]:
    return {"steady_mb": resident_mb([pid]), "peak_mb": peak_mb(pid)}
