"""A gateway and devices, each started by the command that an operator would type."""

import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from edgefl.bench import Figures
from edgefl.bench.measuring import scratch_folder
from edgefl.bench.reference_jobs import UNMASKED
from edgefl.bench.workloads import SHAKESPEARE, copied
from edgefl.harness.brokers import Broker, preferred_kind
from edgefl.harness.processes import Child, wait_until
from edgefl.privacy.grants import GRANTS, MIN_SUM
from edgefl.simulation.fleet import EDGEFL, edgefl
from edgefl.simulation.preparation import write_digits
from edgefl_models.data import hold_out, partition
from edgefl_models.errors import EdgeflError
from edgefl_models.package import ModelPackage
from edgefl_models.settings import DataSettings

GATEWAY = "gateway"
DIGITS_JOB = (
    "data.task=classify data.target=digit model.width=16 model.layers=1 model.heads=2 "
    "train.steps=2 train.batch=16"
)
POOL_JOB = (
    "method=pooled-experts data.task=causal-lm data.max_tokens=64 model.name=moe model.heads=4 "
    "model.top_k=2 train.batch=16"
)


def require_program(name: str, package: str) -> None:
    if shutil.which(name) is None:
        raise EdgeflError(f"This benchmark needs {name}. On Debian: `sudo apt install {package}`.")


class Site(ExitStack):
    """A fleet's folders and processes, by name. Leaving it kills the processes.

    `data` has each training device's file, and `source` says where the rows came from.
    """

    def __init__(self, folder: Path, broker: Broker, source: str = "") -> None:
        super().__init__()
        self.folder, self.broker, self.source = folder, broker, source
        self.data: dict[str, Path] = {}
        self.running: dict[str, Child] = {}
        self.device_options = ["--threads", "1"]

    def partition(self, sample: Path, data: DataSettings, devices: int) -> None:
        (folder := self.folder / "shares").mkdir()
        self.data = {s.name: s.path for s in partition(sample, data, "iid", devices, folder, 0)}

    def create(
        self,
        job: str,
        sample: Path,
        route: str = "",
        ca: Path | None = None,
        serving: Sequence[str] = (),
    ) -> None:
        """Makes every folder. Devices reach the broker by `route`; with a `ca`, everyone does."""
        file, gateway = self.folder / "job.toml", self.folder / GATEWAY
        file.touch()
        way = ["--broker", route, "--ca", ca] if ca else ["--broker", self.broker.url]
        init, names = ["--job", file, "--sample", sample, *way], [*self.data, *serving]
        edgefl("gateway", "init", gateway, *init, *(f"--set={each}" for each in job.split()))
        tokens = edgefl("gateway", "invite", gateway, "--broker", route or self.broker.url, *names)
        with self.start(GATEWAY):
            for name, token in zip(names, tokens.split(), strict=True):
                edgefl("device", "enrol", self.folder / name, token)
                edgefl("device", "allow", self.folder / name, *GRANTS, "--min-sum", 2)
        del self.running[GATEWAY]

    @property
    def package(self) -> ModelPackage:
        return ModelPackage(self.folder / GATEWAY / "job-1" / "kit")

    def launch(self, name: str, command: Sequence[object]) -> Child:
        """Kills the one before, if it still runs."""
        if name in self.running:
            self.running[name].kill()
        self.running[name] = Child([*map(str, command)], log=self.folder / f"{name}.log")
        self.callback(self.running[name].kill)
        return self.running[name]

    def start(self, name: str, launcher: Sequence[str] = EDGEFL) -> Child:
        options = ["--data", self.data[name], *self.device_options] if name in self.data else []
        return self.launch(name, [*launcher, _program(name), "run", self.folder / name, *options])

    def start_all(self, launcher: Sequence[str] = EDGEFL) -> None:
        for name in (GATEWAY, *self.data):
            self.start(name, launcher)

    def status(self, name: str = GATEWAY) -> Figures:
        return msgspec.json.decode(edgefl(_program(name), "status", self.folder / name, "--json"))

    @property
    def round(self) -> int:
        """The last commit that the gateway has logged. Cheaper than its status."""
        log = self.running[GATEWAY].log.read_bytes()
        return int([0, *re.findall(rb"round (\d+) of", log[-20_000:])][-1])

    def wait(self, condition: Callable[[], object], every_s: float = 0.01) -> None:
        wait_until(condition, self.running.values(), every_s)

    def wait_for_round(self, number: int) -> None:
        self.wait(lambda: self.round >= number)

    def served_hashes(self) -> dict[str, str]:
        """Every party's, once all devices serve the last release."""
        self.wait(lambda: all(self.status(name)["done"] for name in self.data), every_s=2)
        return {name: self.status(name)["weights_sha256"] for name in self.running}


def _program(name: str) -> str:
    return "gateway" if name == GATEWAY else "device"


@contextmanager
def digits_site(
    devices: int,
    changes: str,
    broker: Broker | None = None,
    route: str = "",
    ca: Path | None = None,
) -> Iterator[Site]:
    """Not yet started. A small model learns the digits, and every round needs every device."""
    with (
        scratch_folder() as folder,
        broker or Broker("mosquitto") as used,
        Site(folder, used) as site,
    ):
        sample, _ = write_digits(folder)
        site.partition(sample, DataSettings(task="classify", target="digit"), devices)
        privacy = UNMASKED if devices < MIN_SUM else ""
        site.create(f"{DIGITS_JOB} round.quorum={devices} {privacy} {changes}", sample, route, ca)
        yield site


@contextmanager
def site_with(data_dir: Path | None, file: str) -> Iterator[Site]:
    with (
        copied(data_dir, file) as (folder, source),
        Broker(preferred_kind()) as broker,
        Site(folder, broker, source) as site,
    ):
        yield site


@contextmanager
def running_pool(devices: int, data_dir: Path | None, changes: str) -> Iterator[tuple[Site, Path]]:
    """Pooled experts learn a text, and a round can do without one device. Also the test file."""
    with site_with(data_dir, SHAKESPEARE) as site:
        data, quorum = DataSettings(task="causal-lm"), devices - 1
        (held_out := site.folder / "held-out").mkdir()
        sample, test = hold_out(site.folder / "input.txt", data, held_out, 0)
        site.partition(sample, data, devices)
        site.create(
            f"{POOL_JOB} round.min_devices={devices} round.quorum={quorum} {changes}", sample
        )
        site.start_all()
        yield site, test
