"""How a fleet bears faults. Each part says whether it `met` its target."""

from pathlib import Path
from typing import Any

from benchmarks import SUITE


def measure_faults(data_dir: Path | None) -> dict[str, Any]:
    return SUITE.run_parts("faults-", data_dir)
