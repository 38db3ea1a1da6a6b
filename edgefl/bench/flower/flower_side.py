"""Flower's side, in a virtual environment that is made on first use in the cache folder."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import safetensors.numpy

from edgefl.bench.flower import apps
from edgefl.bench.flower.apps.orders import VELOCITY, Client, Orders, Variant
from edgefl.bench.flower.sides import Mark, Side, Workload
from edgefl.bench.measuring import peak_mb, process_stat
from edgefl.harness.brokers import LOOPBACK, free_port, is_listening
from edgefl.harness.processes import Child, wait_until
from edgefl.simulation.settings import SimulateSettings
from edgefl_models.errors import EdgeflError
from edgefl_models.package import ModelPackage
from edgefl_models.weights import Weights

FLOWER_VERSION = "1.42.0"
_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"

_LOOK_EVERY_S = 0.05


def flower_programs() -> Path:
    """The environment's bin folder."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "edgefl" / f"flower-{FLOWER_VERSION}-{_PYTHON}"
    programs = folder / "bin"
    borrowed = folder / "lib" / _PYTHON / "site-packages" / "borrowed.pth"
    if not (borrowed.exists() and (programs / "python").exists()):
        print(f"Installing Flower {FLOWER_VERSION} into {folder}", file=sys.stderr, flush=True)
        _run(sys.executable, "-m", "venv", "--clear", folder)
        _run(programs / "python", "-I", "-m", "pip", "install", f"flwr=={FLOWER_VERSION}")
    # A path file comes after Flower's own packages, so it adds only torch and the model's code.
    # Written last, it also marks the environment as whole.
    borrowed.write_text("".join(f"{Path(entry).absolute()}\n" for entry in sys.path))
    return programs


def flower_variables(programs: Path, home: Path) -> dict[str, str]:
    """With these Flower contacts nobody, and writes only under `home`."""
    foreign = ("PYTHONPATH", "FLWR_")
    own = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    return own | {
        "PATH": os.pathsep.join([str(programs), *os.get_exec_path()]),
        "FLWR_HOME": str(home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.25",
        "OPENBLAS_NUM_THREADS": "1",
        "no_proxy": "*",
        "no_grpc_proxy": "127.0.0.1",
    }


def _run(*command: object) -> None:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if done.returncode:
        cause = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2]
        raise EdgeflError(f"Flower {FLOWER_VERSION} could not be installed: {cause}")


class FlowerSide(Side):
    """Flower's server and clients, as processes."""

    def __init__(
        self,
        workload: Workload,
        package: ModelPackage,
        variant: Variant,
        folder: Path,
        stack: ExitStack,
    ) -> None:
        prepared, port = workload.prepared, free_port()
        self._folder, self._stack, self._programs = folder, stack, flower_programs()
        super().__init__(workload, port, stack)
        clients = [
            Client(share.name, str(share.path), share.rows, self._ports[share.name])
            for share in prepared.shares
        ]
        self._orders = Orders(
            str(folder), prepared.job, str(package.folder), variant, workload.trains, port, clients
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
            wait_until(checkpoint.exists, self._children, _LOOK_EVERY_S)
            # The file's own time lies before the first byte of the next round.
            yield self._mark(number, checkpoint.stat().st_mtime)

    def weights(self, round_number: int) -> Weights:
        state = safetensors.numpy.load_file(self._orders.checkpoint(round_number))
        return {name: tensor for name, tensor in state.items() if not name.startswith(VELOCITY)}

    def server_peak_mb(self) -> float:
        """Of its largest process, which leaves out the rest of a SuperLink's."""
        return max(map(peak_mb, _family(self._children[0].process.pid)))

    def _start_direct(self) -> None:
        program = ["python", "-m", f"{apps.__name__}.direct", self._orders_file]
        self._start_server(*program)
        wanted = SimulateSettings.of(self._orders.job).workers or os.cpu_count() or 1
        workers = min(len(self._orders.clients), wanted)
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
        wait_until(lambda: is_listening(self._orders.port), self._children, _LOOK_EVERY_S)
        self._started_at = time.time()

    def _start(self, name: str, program: object, *arguments: object) -> None:
        child = Child(
            [str(self._programs / str(program)), *map(str, arguments)],
            log=self._folder / f"{name}.log",
            env=flower_variables(self._programs, self._folder / "home"),
        )
        self._stack.callback(_kill_family, child)
        self._children.append(child)


def _family(pid: int) -> list[int]:
    """A process and its descendants. A SuperLink's leave its process group."""
    children: defaultdict[int, list[int]] = defaultdict(list)
    for each in (int(path.name) for path in Path("/proc").glob("[0-9]*")):
        with suppress(OSError):
            children[int(process_stat(each)[1])].append(each)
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
