"""What splitting a model gives and costs. Each part says whether it `met` its target."""

from pathlib import Path
from typing import Any

from benchmarks import SUITE


def measure_split(data_dir: Path | None) -> dict[str, Any]:
    return SUITE.run_parts("split-", data_dir)
