"""What splitting a model gives and costs. Each part says whether it `met` its target."""

from pathlib import Path
from typing import Any

from edgefl.harness.benchmarks import run_parts


def measure_split(data_dir: Path | None) -> dict[str, Any]:
    return run_parts("split-", data_dir)
