"""Learning curves: a run's score against its rounds, and against the bytes that it has moved."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from humanize import naturalsize

from edgefl.charts import ROUNDS, Axis, Point, Series, format_score, is_finite, line_chart
from edgefl.reports.pages import paragraphs, section

Report = Mapping[str, Any]


class Curve(NamedTuple):
    """A run's measured scores. `by_bytes` is empty for a run that sends nothing."""

    by_round: list[Point]
    by_bytes: list[Point]


def curves(report: Report) -> Curve:
    curve, moved = Curve([], []), 0
    for entry in report["rounds"]:
        moved += entry["up_bytes"] + entry["down_bytes"]
        if is_finite(score := entry.get("score")):
            curve.by_round.append(Point(entry["round"], score))
            if moved:
                curve.by_bytes.append(Point(moved, score))
    return curve


def total_bytes(report: Report) -> float:
    return sum(entry["up_bytes"] + entry["down_bytes"] for entry in report["rounds"])


def curve_metric(report: Report) -> str:
    """A gateway that has no labels, or no device's threshold, follows the loss."""
    return str(report.get("curve_metric", report["metric"]))


def curve_name(report: Report) -> str:
    """What the curve measures, such as "Validation accuracy"."""
    return f"{report['curve_data'].capitalize()} {curve_metric(report)}"


def curve_section(
    report: Report,
    by: Literal["round", "bytes"],
    series: Sequence[Series],
    key: str = "",
    log: bool = False,
) -> str:
    """A chart of series that were measured as `report` was. `key` is HTML."""
    title = f"{curve_name(report)} by {by}"
    if not series:
        return section(title, paragraphs("Nothing is sent."))
    x = ROUNDS._replace(title="Round", includes=(0,))
    if by == "bytes":
        x = Axis(naturalsize, "Bytes that one device has sent and received", includes=(0,))
    if log:
        x = Axis(x.write, f"{x.title} (log scale)", log=True)
    y = Axis(partial(format_score, curve_metric(report)))
    return section(title, line_chart(title, series, x, y), key)
