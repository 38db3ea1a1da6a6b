"""edgefl and Flower side by side, on the same model, data shares and local steps."""

from pathlib import Path
from typing import Any

from edgefl.bench import SUITE
from edgefl.bench.flower.environment import flower_programs


def measure_flower(data_dir: Path | None) -> dict[str, Any]:
    flower_programs()  # without Flower there is no result, only an error
    result = SUITE.run_parts("flower-", data_dir)
    headline = result["parts"]["flower-round"]
    return {key: headline.get(key) for key in ("speed_ratio", "memory_ratio")} | result
