"""What a device that only serves costs, and whether releases ever cost it a request."""

from pathlib import Path
from typing import Any

from benchmarks.boards.footprint import measure_footprint
from benchmarks.boards.switching import measure_switching


def measure_boards(data_dir: Path | None) -> dict[str, Any]:
    return {**measure_footprint(), **measure_switching(data_dir)}
