"""A gateway and devices, each started by the command that an operator would type."""

import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from edgefl.harness.brokers import Broker
from edgefl.harness.processes import Child
from edgefl.simulation.fleet import EDGEFL, edgefl
from edgefl.simulation.preparation import write_digits
from edgefl_models.data import partition
from edgefl_models.errors import EdgeflError
from edgefl_models.settings import DataSettings

GATEWAY = "gateway"
PATIENCE_S = 900.0

_SMALL_JOB = """
data = { task = "classify", target = "digit" }
model = { width = 16, layers = 1, heads = 2 }
train = { steps = 2, batch = 16 }
"""


def require_program(name: str, package: str) -> None:
    if shutil.which(name) is None:
        raise EdgeflError(f"This benchmark needs {name}. On Debian: `sudo apt install {package}`.")


class Site:
    """Every device is required in each round. Parties go by name, and the gateway by GATEWAY."""

    def __init__(self, folder: Path, broker: Broker, devices: int, stack: ExitStack) -> None:
        self.folder, self.broker = folder, broker
        self.running: dict[str, Child] = {}
        self._stack = stack
        self._sample, _ = write_digits(folder)
        (folder / "shares").mkdir()
        data = DataSettings(task="classify", target="digit")
        shares = partition(self._sample, data, "iid", devices, folder / "shares", 0)
        self.data = {share.name: share.path for share in shares}

    def found(self, *settings: str, options: Sequence[object] = (), route: str = "") -> None:
        """Makes every folder. Devices reach the broker by `route`, if one is given."""
        job, gateway = self.folder / "job.toml", self.folder / GATEWAY
        job.write_text(_SMALL_JOB)
        edgefl(
            *("gateway", "init", gateway, "--job", job, "--broker", self.broker.url),
            *("--sample", self._sample, *options),
            *(f"--set={setting}" for setting in (f"round.quorum={len(self.data)}", *settings)),
        )
        tokens = edgefl(
            "gateway", "invite", gateway, "--broker", route or self.broker.url, *self.data
        )
        with self.start(GATEWAY):
            for name, token in zip(self.data, tokens.split(), strict=True):
                edgefl("device", "enrol", self.folder / name, token)
        del self.running[GATEWAY]

    def start(self, name: str, launcher: Sequence[str] = EDGEFL) -> Child:
        """Kills the one before, if it still runs."""
        if name in self.running:
            self.running[name].kill()
        command = [*launcher, _program(name), "run", str(self.folder / name)]
        if name != GATEWAY:
            command += ["--data", str(self.data[name]), "--threads", "1"]
        self.running[name] = Child(command, log=self.folder / f"{name}.log")
        self._stack.callback(self.running[name].kill)
        return self.running[name]

    def start_all(self, launcher: Sequence[str] = EDGEFL) -> None:
        for name in (GATEWAY, *self.data):
            self.start(name, launcher)

    def status(self, name: str) -> dict[str, Any]:
        return msgspec.json.decode(edgefl(_program(name), "status", self.folder / name, "--json"))

    @property
    def round(self) -> int:
        """The last commit that the gateway has logged. Cheaper than its status."""
        log = self.running[GATEWAY].log.read_bytes()
        return int([0, *re.findall(rb"round (\d+) of", log[-20_000:])][-1])

    def wait(self, condition: Callable[[], object], every_s: float = 0.01) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            for name, child in self.running.items():
                if child.process.poll() is not None:
                    raise EdgeflError(f"{name} ended by itself:\n{child.last_words()}")
            if time.monotonic() > deadline:
                raise EdgeflError(f"The fleet is stuck:\n{self.running[GATEWAY].last_words()}")
            time.sleep(every_s)

    def wait_until_served(self) -> None:
        self.wait(lambda: all(self.status(name)["done"] for name in self.data), every_s=2)


def _program(name: str) -> str:
    return "gateway" if name == GATEWAY else "device"


@contextmanager
def open_site(devices: int, broker_settings: str = "") -> Iterator[Site]:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="edgefl-"))
        broker = stack.enter_context(Broker("mosquitto", broker_settings))
        yield Site(Path(folder).resolve(), broker, devices, stack)
