"""The size of a serving-only install, and how quickly its command starts."""

import subprocess
import sys
import time
from importlib.metadata import files, packages_distributions
from pathlib import Path
from typing import Any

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


def serving_distributions() -> set[str]:
    """What a device imports to enrol, follow releases and serve."""
    done = subprocess.run(
        [sys.executable, "-c", _LIST_IMPORTS], capture_output=True, text=True, check=True
    )
    owners = packages_distributions()
    names = (name for module in done.stdout.split() for name in owners.get(module, ()))
    return {name.lower().replace("_", "-") for name in names}


def measure_footprint() -> dict[str, Any]:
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
