"""What privacy gives and costs. Each part says whether it `met` its target."""

from pathlib import Path
from typing import Any

from benchmarks import SUITE


def measure_privacy(data_dir: Path | None) -> dict[str, Any]:
    return SUITE.run_parts("privacy-", data_dir)
