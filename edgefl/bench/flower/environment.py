"""Flower's own virtual environment, made on first use and kept in the user's cache folder."""

import os
import subprocess
import sys
from pathlib import Path

from edgefl_models.errors import EdgeflError

FLOWER_VERSION = "1.42.0"
_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"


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
