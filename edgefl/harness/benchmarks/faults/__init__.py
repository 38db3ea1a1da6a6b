"""How a fleet bears faults. Each part says whether it `met` its target."""

from pathlib import Path
from typing import Any

from edgefl.harness.benchmarks import BENCHMARKS, run_benchmark
from edgefl_models.errors import EdgeflError


def measure_faults(data_dir: Path | None) -> dict[str, Any]:
    """A part that cannot run, for want of data or a program, leaves the others their results."""
    parts = {}
    for name in BENCHMARKS:
        if name.startswith("faults-"):
            try:
                parts[name] = run_benchmark(name, data_dir)
            except EdgeflError as error:
                parts[name] = {"met": False, "error": str(error)}
    return {"met": all(part["met"] for part in parts.values()), "parts": parts}
