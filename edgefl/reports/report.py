"""A simulation's report as one page, which has no script and loads nothing."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from itertools import accumulate
from typing import Any

from edgefl.reports.charts import colour, legend, line_chart, stacked_bar
from edgefl.reports.pages import notes_section, page, section, table

Report = Mapping[str, Any]

MAX_NAMED_LABELS = 24
MAX_SEGMENTS = 20_000

_FRACTIONS = ("accuracy", "f1", "exact_match")


def _size(count: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("KB", 1e3)):
        if count >= 0.9995 * factor:
            return f"{count / factor:.3g} {unit}"
    return f"{count:.0f} B"


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _score(report: Report, value: float | None) -> str:
    if value is None or not _is_number(value):
        return "none"
    is_fraction = report["metric"] in _FRACTIONS and value <= 1.001
    return f"{100 * value:.4g}%" if is_fraction else f"{value:.4g}"


def _figures(report: Report) -> Iterator[tuple[str, str, str]]:
    served = f"{_score(report, report.get('onnx_score'))} on ONNX Runtime"
    yield f"Test {report['metric']}", _score(report, report["score"]), served
    for verb, key in (("sends", "up_bytes"), ("receives", "down_bytes")):
        if count := report[key]:
            ratio = report["float32_bytes"] / count
            beside = f"a round; float32 takes {_size(report['float32_bytes'])}"
            beside += f", {ratio:,.{int(ratio < 10)}f} times as much" if ratio >= 1.05 else ""
            yield f"A device {verb}", _size(count), beside
    if report["setup_bytes"]:
        yield "Set-up, per device", _size(report["setup_bytes"]), "once, before its first round"
    parameters = f"{report['trainable_parameters']:,} trainable parameters"
    yield "Bundle", _size(report["bundle_bytes"]), parameters
    if report.get("epsilon") is not None:
        privacy = report["job"].get("privacy")
        terms = " for each {unit}, at delta {delta:g}".format(**privacy) if privacy else ""
        yield "Privacy budget spent", f"{report['epsilon']:.3g}", f"epsilon{terms}"


def _headline(report: Report) -> str:
    cards = "".join(
        f"<div><dt>{escape(title)}</dt><dd>{escape(value)}</dd><dd>{escape(note)}</dd></div>"
        for title, value, note in _figures(report)
    )
    return f'<dl class="headline">{cards}</dl>'


def _curves(report: Report) -> str:
    rounds = report["rounds"]
    moved = list(accumulate(entry["up_bytes"] + entry["down_bytes"] for entry in rounds))
    scored = [
        (entry["round"], total, entry["score"])
        for entry, total in zip(rounds, moved, strict=True)
        if _is_number(entry.get("score"))
    ]
    if not scored:
        return ""
    name = f"{report['curve_data'].capitalize()} {report['metric']}"

    def chart(by: str, axis: str, column: int) -> str:
        points = [(point[column], point[2]) for point in scored]
        show_x = _size if column else "{:,.0f}".format
        title = f"{name} by {by}"
        return section(title, line_chart(points, title, axis, show_x, lambda y: _score(report, y)))

    charts = chart("round", "Round", 0)
    if moved[-1]:
        charts += chart("bytes", "Bytes that one device has sent and received", 1)
    else:
        charts += section(f"{name} by bytes", "<p>This method sends nothing.</p>")
    return f'<div class="pair">{charts}</div>'


def _devices(report: Report) -> str:
    devices = report["devices"]
    if not devices:
        return ""
    totals: Counter[str] = Counter()
    for device in devices:
        totals.update(device["labels"])
    shown = sorted(label for label, _ in totals.most_common(MAX_SEGMENTS // len(devices)))
    colours = {label: colour(index) for index, label in enumerate(shown)}
    rest = "#98a2b0" if totals else "var(--accent)"
    all_rows = max(1, sum(device["rows"] for device in devices))
    max_rows = max(1, *(device["rows"] for device in devices))
    private = all("epsilon" in device for device in devices)

    def row(device: Report) -> list[str]:
        counts, rows = device["labels"], device["rows"]
        parts = [(f"{n}: {counts[n]:,}", counts[n], colours[n]) for n in shown if n in counts]
        others = max(0, rows - sum(count for _, count, _ in parts))
        parts.append((f"{others:,} {'other ' * bool(totals)}rows", others, rest))
        cells = [escape(device["name"]), f"{rows:,}", f"{rows / all_rows:.1%}"]
        cells += [f"{device['epsilon']:.3g}"] if private else []
        return [*cells, *[f"{len(counts):,}"] * bool(totals), stacked_bar(parts, rows / max_rows)]

    titles = ["Device", "Rows", "Share", *["Epsilon"] * private]
    titles += ["Labels", "Rows by label"] if totals else [""]
    key = f"<p>{len(totals):,} labels. Point at a part of a bar for its label and count.</p>"
    if len(totals) <= MAX_NAMED_LABELS:
        key = legend(list(colours.items()))
    return section("Each device's share of the data", table(titles, map(row, devices)) + key)


def _experts(report: Report) -> str:
    layers = [shares for shares in report["expert_shares"] if shares]
    if not layers:
        return ""

    def row(layer: int, shares: Sequence[float]) -> list[str]:
        parts = [
            (f"Expert {i + 1}: {share:.1%}", share, colour(i)) for i, share in enumerate(shares)
        ]
        return [str(layer), f"{min(shares):.1%}", f"{max(shares):.1%}", stacked_bar(parts)]

    rows = [row(layer, shares) for layer, shares in enumerate(layers, 1)]
    shown = table(["Layer", "Least", "Most", "Tokens by expert"], rows)
    key = legend([(f"Expert {i + 1}", colour(i)) for i in range(max(map(len, layers)))])
    return section("Each expert's share of the tokens", shown + key)


def _notes(report: Report) -> str:
    return notes_section(report["notes"]) if report["notes"] else ""


def _settings(settings: Report, prefix: str = "") -> Iterator[list[str]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _settings(value, f"{prefix}{key}.")
        elif value is not None:
            yield [escape(prefix + key), escape(json.dumps(value, ensure_ascii=False))]


def _details(report: Report) -> str:
    rounds = [
        [
            *(escape(str(entry[key])) for key in ("round", "devices")),
            f"{entry['seconds']:.1f}",
            *(_size(entry[key]) for key in ("up_bytes", "down_bytes")),
            _score(report, entry["score"]) if "score" in entry else "",
        ]
        for entry in report["rounds"]
    ]
    tables = {
        "Rounds": table(["Round", "Devices", "Seconds", "Up", "Down", report["metric"]], rounds),
        "Job": table(["Key", "Value"], _settings(report["job"])),
    }
    return "".join(f"<details><summary>{k}</summary>{v}</details>" for k, v in tables.items())


def _weights(report: Report) -> str:
    return f"<p>Final weights, SHA-256: <code>{escape(str(report['weights_sha256']))}</code></p>"


def render_report(report: Report) -> str:
    job = report["job"]
    what = [job.get("model", {}).get("name"), job.get("data", {}).get("task"), report["method"]]
    title = f"edgefl report: {', '.join(filter(None, what))}"
    facts = [f"Devices: {len(report['devices']):,}", f"Rounds: {len(report['rounds']):,}"]
    facts.append(f"Time: {report['seconds']:,.0f} s")
    facts += [f"Broker: {report['broker']}"] if report.get("broker") else []
    parts = _headline, _curves, _devices, _experts, _notes, _details, _weights
    return page(title, " · ".join(facts), "\n".join(part(report) for part in parts))
