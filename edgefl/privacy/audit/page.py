"""An audit's findings as one page, which has no script and loads nothing, and as plain text."""

from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files

from edgefl.harness.charts import gauge
from edgefl.privacy.audit.findings import Defence, Findings, Result

NO_PROOF = (
    "A high figure shows a leak. A low one is no proof of privacy: these attacks are simple, and "
    "stronger ones exist. Only differential privacy bounds every attack on a row."
)
DEFENCES = {
    "none": "Sealing alone",
    "secure-sum": "Secure sum",
    "differential-privacy": "Differential privacy",
}
QUESTIONS = {
    "membership": (
        "Was this row in the training data?",
        "Asked of the released model, which every device holds. Rows that the fleet trained on "
        "are set against like rows that were kept from it.",
    ),
    "tokens": (
        "Which tokens did this device train on?",
        "Asked of its first update as the gateway sees it, or under secure sum of the round's "
        "total. Its tokens are set against equally frequent ones that only others hold. A total "
        "can still show that someone in the fleet holds a token.",
    ),
    "labels": (
        "Which labels does this device have more of than the fleet?",
        "Asked of its first update as the gateway sees it, or under secure sum of the round's "
        "total.",
    ),
}
_SCALE = (
    "Recovery is 0 for a guess, and 1 if the attack is always right. Guessing stays below "
    "the chance level, marked on each bar, about 99 times in 100. The control is the same attack "
    "on a model and an update that never saw the rows."
)
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_STYLE = """
section p + p, table + p { margin-top: 8px; }
dt + dd { font-size: 19px; }
table { table-layout: fixed; }
th:first-child { width: 19%; }
th:nth-child(2) { width: 36%; }
.gauge { position: relative; height: 15px; border-radius: 3px; background: var(--rule); }
.gauge i { display: block; height: 100%; border-radius: 3px; }
.gauge b { position: absolute; top: -3px; bottom: -3px; border-left: 2px solid var(--ink); }
@media (max-width: 620px) {
  th:first-child { width: 26%; }
  th:nth-child(2) { width: 0; }
  th:nth-child(2), td:nth-child(2) { padding: 0; visibility: hidden; }
}
"""
_LEAK_COLOUR = "#d9662b"


def _verdict(result: Result) -> str:
    if result.leaks:
        return "Leaks"
    return "Too few to tell" if result.chance > 0.5 else "None found"


def _gaps(findings: Findings, measure: str) -> list[str]:
    """Each reason once, with the defences that it holds for unless that is all of them."""
    by_reason: dict[str, list[str]] = {}
    for gap in findings.not_measured:
        if gap.measure in (measure, None):
            by_reason.setdefault(gap.reason, []).append(DEFENCES[gap.defence].lower())
    return [
        f"Not measured{'' if len(each) == len(DEFENCES) else ' under ' + ' or '.join(each)}. {why}"
        for why, each in by_reason.items()
    ]


def _budget(defence: Defence) -> str:
    return f", epsilon {defence.epsilon:g}, delta {defence.delta:g}" if defence.epsilon else ""


def summary(findings: Findings) -> str:
    lines = [f"{'measure':12}{'defence':22}recovery  chance  control  {findings.metric}"]
    for measure in QUESTIONS:
        lines += [
            f"{measure:12}{r.defence:22}{r.recovery:8.2f}{r.chance:8.2f}{r.control:9.2f}  "
            f"{r.score:<{max(8, len(findings.metric))}.4g}  {_verdict(r).lower()}"
            for r in findings.results
            if r.measure == measure
        ]
        lines += [f"{measure:12}{gap}" for gap in _gaps(findings, measure)]
    return "\n".join([*lines, NO_PROOF])


def _paragraphs(texts: Iterable[str]) -> str:
    return "".join(f"<p>{escape(text)}</p>" for text in texts)


def _section(title: str, *parts: str) -> str:
    return f"<section><h2>{escape(title)}</h2>{''.join(parts)}</section>"


def _table(results: Sequence[Result]) -> str:
    def row(result: Result) -> str:
        fill = _LEAK_COLOUR if result.leaks else "var(--accent)"
        figures = (f"{value:.2f}" for value in (result.recovery, result.chance, result.control))
        verdict = f"<b>{_verdict(result)}</b>" if result.leaks else _verdict(result)
        bar = gauge(result.recovery, result.chance, fill)
        cells = (DEFENCES[result.defence], bar, *figures, verdict)
        return f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"

    titles = ("Defence", "", "Recovery", "Chance", "Control", "Finding")
    head = "".join(f"<th>{title}</th>" for title in titles)
    return (
        f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(map(row, results))}</tbody></table>"
    )


def _measure(findings: Findings, measure: str) -> str:
    question, how = QUESTIONS[measure]
    results = [result for result in findings.results if result.measure == measure]
    measured = [_paragraphs([how]), _table(results)] if results else []
    title = f"{measure.capitalize()}: {question[0].lower()}{question[1:]}"
    return _section(title, *measured, _paragraphs(_gaps(findings, measure)))


def _card(findings: Findings, defence: Defence) -> str:
    leaked = [r.measure for r in findings.results if r.defence == defence.name and r.leaks]
    lines = (
        f"Leaks {', '.join(leaked)}" if leaked else "No leak found",
        f"Test {findings.metric} {defence.score:.4g}",
        f"Codec {defence.codec}, {defence.trainable_parameters:,} trainable parameters",
    )
    values = "".join(f"<dd>{escape(line)}</dd>" for line in lines)
    return f"<div><dt>{DEFENCES[defence.name]}{_budget(defence)}</dt>{values}</div>"


def render_audit(findings: Findings) -> str:
    title = escape(f"edgefl audit: {findings.model}, {findings.task}")
    style = files("edgefl.harness").joinpath("report.css").read_text(encoding="utf-8") + _STYLE
    cards = "".join(_card(findings, defence) for defence in findings.defences)
    notes = "".join(f"<li>{escape(note)}</li>" for note in findings.notes)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<link rel="icon" href="data:,">
<style>{style}</style>
</head>
<body><main>
<header><h1>{title}</h1><p>Devices: {findings.devices:,} · Rounds: {findings.rounds:,}</p></header>
<dl class="headline">{cards}</dl>
{_section("How to read this", _paragraphs([NO_PROOF, _SCALE]))}
{"".join(_measure(findings, measure) for measure in QUESTIONS)}
{_section("Notes", f'<ul class="notes">{notes}</ul>')}
</main></body>
</html>
"""
