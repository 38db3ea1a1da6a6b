"""Reading report.json, and the pages that show runs and audits."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from edgefl.reports.plots import Plots
from edgefl_models.errors import EdgeflError

REPORT_FORMAT = 1


class _Header(Struct):
    format: int


class _Round(Struct):
    round: int
    devices: int
    seconds: float
    up_bytes: float
    down_bytes: float
    score: float | None = None


class _Device(Struct):
    name: str
    rows: int | None
    labels: dict[str, int]
    score: float | None = None


class _Job(Struct):
    data: dict[str, Any] = {}
    model: dict[str, Any] = {}
    privacy: dict[str, Any] = {}


class _Contents(Struct):
    """The keys of report.json that the pages cannot do without."""

    method: str
    metric: str
    score: float | None
    curve_data: str
    seconds: float
    trainable_parameters: int
    float32_bytes: int
    bundle_bytes: int
    up_bytes: float
    down_bytes: float
    setup_bytes: float
    weights_sha256: str
    rounds: list[_Round]
    devices: list[_Device]
    expert_shares: list[list[float | None]]
    notes: list[str]
    job: _Job
    epsilon: float | None = None
    baseline_score: float | None = None
    plots: Plots = []
    curve_metric: str = ""
    recall: dict[str, float] = {}
    warnings: list[str] = []


def read_report(folder_or_file: Path) -> dict[str, Any]:
    """The contents of a run's report.json, given that file or the folder that holds it."""
    path = folder_or_file / "report.json" if folder_or_file.is_dir() else folder_or_file
    fix = "Give the folder that `edgefl simulate --out` wrote, or the report.json in it."
    try:
        report: dict[str, Any] = msgspec.json.decode(path.read_bytes())
        if (found := msgspec.convert(report, _Header).format) > REPORT_FORMAT:
            raise EdgeflError(
                f"{path} has format {found}, from a newer edgefl. This one reads up to format "
                f"{REPORT_FORMAT}. Upgrade edgefl."
            )
        msgspec.convert(report, _Contents)
    except OSError as error:
        raise EdgeflError(f"Cannot read {path}: {error.strerror}. {fix}") from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise EdgeflError(f"{path} is damaged, or is not a report: {error}. {fix}") from error
    return report
