"""Flower's side: its server and clients, as processes of its own environment."""

import os
import shutil
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import safetensors.numpy

from edgefl.bench.flower import apps
from edgefl.bench.flower.apps.orders import VELOCITY, Client, Orders, Variant
from edgefl.bench.flower.environment import flower_programs, flower_variables
from edgefl.bench.flower.side import Contest, Mark, Meter, wait_until
from edgefl.bench.memory import peak_mb
from edgefl.harness.brokers import LOOPBACK, free_port, is_listening
from edgefl.harness.processes import Child
from edgefl.simulation.settings import SimulateSettings
from edgefl_models.errors import EdgeflError
from edgefl_models.package import ModelPackage
from edgefl_models.weights import Weights

_LOOK_EVERY_S = 0.05


class FlowerSide:
    def __init__(
        self,
        contest: Contest,
        package: ModelPackage,
        variant: Variant,
        folder: Path,
        stack: ExitStack,
    ) -> None:
        prepared, port = contest.prepared, free_port()
        self._folder, self._stack, self._programs = folder, stack, flower_programs()
        self.meter = Meter(contest, port, stack)
        clients = [
            Client(share.name, str(share.path), share.rows, self.meter.ports[share.name])
            for share in prepared.shares
        ]
        self._orders = Orders(
            str(folder), prepared.job, str(package.folder), variant, contest.trains, port, clients
        )
        self._orders_file = folder / "orders.json"
        (folder / "home").mkdir(parents=True)
        self._orders_file.write_bytes(msgspec.json.encode(self._orders))
        self._children: list[Child] = []

    def marks(self) -> Iterator[Mark]:
        if self._orders.variant.runtime == "direct":
            self._start_direct()
        else:
            self._start_superlink()
        for number in range(1, self._orders.job.rounds + 1):
            checkpoint = self._orders.checkpoint(number)
            self._wait(checkpoint.exists)
            # The file's own time lies before the first byte of the next round.
            yield self.meter.mark(number, checkpoint.stat().st_mtime)

    def weights(self, round_number: int) -> Weights:
        state = safetensors.numpy.load_file(self._orders.checkpoint(round_number))
        return {name: tensor for name, tensor in state.items() if not name.startswith(VELOCITY)}

    def server_peak_mb(self) -> float:
        """Of its largest process, which leaves out the rest of a SuperLink's."""
        return max(map(peak_mb, _family(self._children[0].process.pid)))

    def _start_direct(self) -> None:
        program = ["python", "-m", f"{apps.__name__}.direct", self._orders_file]
        self._start_server(*program)
        orders = self._orders
        workers = min(
            len(orders.clients), SimulateSettings.of(orders.job).workers or os.cpu_count() or 1
        )
        for worker in range(workers):
            self._start(f"clients-{worker}", *program, worker, workers)

    def _start_superlink(self) -> None:
        port, listen = self._orders.port, ["--insecure", "--host", LOOPBACK, "--port"]
        self._start_server("flower-superlink", *listen, port)
        for index, client in enumerate(self._orders.clients):
            self._start(
                client.name,
                *("flower-supernode", *listen, free_port()),
                *("--superlink", f"{LOOPBACK}:{client.port}", "--node-config", f"index={index}"),
            )
        link = {"default": "own", "own": {"address": f"{LOOPBACK}:{port}", "insecure": True}}
        (self._folder / "home/config.toml").write_bytes(msgspec.toml.encode({"superlink": link}))
        self._start("run", "flwr", "run", self._write_app(), "own")

    def _write_app(self) -> Path:
        folder = self._folder / "app"
        folder.mkdir()
        shutil.copy(Path(apps.__file__).with_name("superlink.py"), folder)
        app = {
            "publisher": "edgefl",
            "components": {"serverapp": "superlink:server", "clientapp": "superlink:client"},
            "config": {"orders": str(self._orders_file)},
        }
        project = {"project": {"name": "side", "version": "1.0.0"}, "tool": {"flwr": {"app": app}}}
        (folder / "pyproject.toml").write_bytes(msgspec.toml.encode(project))
        return folder

    def _start_server(self, *command: object) -> None:
        self._start("server", *command)
        self._wait(lambda: is_listening(self._orders.port))
        self.meter.start()

    def _start(self, name: str, program: object, *arguments: object) -> None:
        child = Child(
            [str(self._programs / str(program)), *map(str, arguments)],
            log=self._folder / f"{name}.log",
            env=flower_variables(self._programs, self._folder / "home"),
        )
        self._stack.callback(_kill_family, child)
        self._children.append(child)

    def _wait(self, condition: Callable[[], bool]) -> None:
        def look() -> bool:
            time.sleep(_LOOK_EVERY_S)
            for child in self._children:
                if child.process.poll():
                    raise EdgeflError(f"Flower's {child.log.stem} failed:\n{child.last_words()}")
            return condition()

        wait_until(look, self._children[0].log)


def _family(pid: int) -> list[int]:
    """A process and its descendants. A SuperLink's leave its process group."""
    children: defaultdict[int, list[int]] = defaultdict(list)
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parent = stat.read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(stat.parent.name))
    family = [pid]
    for member in family:
        family += children[member]
    return family


def _kill_family(child: Child) -> None:
    descendants = _family(child.process.pid)[1:] if child.process.poll() is None else []
    child.kill()
    for pid in descendants:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
