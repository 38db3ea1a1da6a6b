"""Several runs on one page: their scores against rounds and against bytes."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

from humanize import naturalsize

from edgefl.charts import Point, Series, colour, format_score
from edgefl.reports.curves import Curve, Report, curve_name, curve_section, curves, total_bytes
from edgefl.reports.pages import (
    legend,
    notes_section,
    page,
    paragraphs,
    section,
    side_by_side,
    swatch,
    table,
)

LOG_SCALE_FROM = 10  # the ratio of the most bytes that a run moves to the fewest


class _Run(NamedTuple):
    name: str
    colour: str
    report: Report


def render_comparison(reports: Mapping[str, Report]) -> str:
    """A page from runs' names and their report.json. Only runs measured alike share a chart."""
    groups: dict[str, list[_Run]] = {}
    for index, (name, report) in enumerate(reports.items()):
        groups.setdefault(curve_name(report), []).append(_Run(name, colour(index), report))
    parts = []
    if len(groups) > 1:
        warning = (
            f"These runs were not measured alike: {', '.join(groups).lower()}. Each kind has its "
            "own charts and table. Do not compare a score in one with a score in another."
        )
        parts.append(section("Not all of these runs can be compared", paragraphs(warning)))
    for name, runs in groups.items():
        parts += [_charts(runs), _table(name, runs), notes_section(list(_notes(runs)))]
    return page("edgefl comparison", f"Runs: {len(reports):,}", parts)


def _charts(runs: Sequence[_Run]) -> str:
    scored = [(run, curve) for run in runs if (curve := curves(run.report)).by_round]
    if not scored:
        return ""
    first, key = runs[0].report, legend((run.name, run.colour) for run, _ in scored)
    by_round = [Series(run.name, curve.by_round, run.colour) for run, curve in scored]
    rounds = curve_section(first, "round", by_round, key)
    return side_by_side(rounds, _by_bytes(first, scored, key))


def _by_bytes(first: Report, scored: Sequence[tuple[_Run, Curve]], key: str) -> str:
    series = [Series(run.name, c.by_bytes, run.colour) for run, c in scored if c.by_bytes]
    if not series:
        return curve_section(first, "bytes", [])
    ends = [each.points[-1].x for each in series]
    span = min(each.points[0].x for each in series), max(ends)
    baselines = [
        Series(run.name, [Point(x, curve.by_round[-1].y) for x in span], run.colour, reference=True)
        for run, curve in scored
        if not curve.by_bytes
    ]
    if baselines:
        key += paragraphs("A dashed line is the last score of a run that sends nothing.")
    log = max(ends) >= LOG_SCALE_FROM * min(ends)
    return curve_section(first, "bytes", series + baselines, key, log=log)


def _table(name: str, runs: Sequence[_Run]) -> str:
    def cells(run: _Run) -> dict[str, str]:
        report, epsilon = run.report, run.report.get("epsilon")
        return {
            "Run": swatch(run.name, run.colour),
            f"Test {report['metric']}": format_score(report["metric"], report["score"]),
            "Method": escape(report["method"]),
            "Devices": f"{len(report['devices']):,}",
            "Rounds": f"{len(report['rounds']):,}",
            "Up a round": naturalsize(report["up_bytes"]),
            "Down a round": naturalsize(report["down_bytes"]),
            "All rounds": naturalsize(total_bytes(report)),
            "Set-up": naturalsize(report["setup_bytes"]),
            "Epsilon": "" if epsilon is None else f"{epsilon:.3g}",
            "Time": f"{report['seconds']:,.0f} s",
        }

    rows = [cells(run) for run in runs]
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    shown = table(titles, ([row[title] for title in titles] for row in rows))
    how = paragraphs("Bytes are those of one device. The set-up is not in the chart.")
    return section(f"Runs with curves of {name.lower()}", f'<div class="wide">{shown}</div>', how)


def _notes(runs: Sequence[_Run]) -> Iterator[str]:
    """These only warn, as files of different names may hold the same rows."""
    for key in ("task", "target", "validation", "test"):
        first, *others = (run.report["job"].get("data", {}).get(key) for run in runs)
        if any(other != first for other in others):
            yield (
                f"These runs differ in data.{key}. Their scores can be compared only if they "
                "answer the same question about the same rows."
            )
    for run in runs:
        yield from (f"{run.name}: {warning}" for warning in run.report.get("warnings", ()))
        if traffic := run.report.get("traffic_note"):
            yield f"{run.name}: {traffic}"
