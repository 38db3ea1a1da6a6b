"""What activations gave away, as one page and as plain text."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape

from edgefl.audit.activations.findings import (
    MEASURES,
    ActivationFindings,
    DefenceTrial,
    Leak,
    PooledFindings,
    SplitFindings,
)
from edgefl.audit.activations.verdict import undefended
from edgefl.charts import Axis, Point, Series, colour, is_finite, line_chart
from edgefl.methods.split.defences.catalogue import DEFENCES, NONE
from edgefl.reports.pages import gauge, legend, notes_section, page, paragraphs, section, table

NO_PROOF = (
    "A high figure shows a leak. A low one is no proof of privacy: stronger attacks exist, and "
    "noise averages out of a row that is sent many times."
)
_TITLES = dict(zip(MEASURES, ("Vanilla", "Relaxed", "BiSR", "Labels", "Norms"), strict=True))
_RECOVERY = (
    "Recovery is the best of the inversions: the share of tokens named exactly, or for numbers "
    "the share of their variance. Where the targets are the text, Labels counts too. "
    "Shuffled is a control: the same attack on jumbled activations."
)
_RANKING = (
    "Labels is the share of targets read from a gradient, and Norms how well its size tells rare "
    "labels, from 0 for a guess to 1. Score is with the defence at work; Bundle is the exported "
    "model's, without it. Cost is the points that the worse of the two loses. DCS is 1 for no "
    "recovery at no cost. The ranking's scores are on rows held out from training."
)
_STYLE = """
section { overflow-x: auto; }
th, td { overflow-wrap: normal; }
td:first-child { white-space: nowrap; }
.gauge { min-width: 70px; }
.verdict p { color: var(--ink); }
.excerpts td { vertical-align: top; overflow-wrap: anywhere; }
.excerpts td + td { width: 41%; }
mark { background: #d9662b40; color: inherit; border-radius: 2px; }
pre { margin: 10px 0 0; padding: 10px 12px; background: var(--page); border-radius: 6px; }
svg { max-width: 640px; margin: 12px auto 0; }
.curve path { stroke-width: 1; opacity: 0.6; }
"""


def _taken(findings: ActivationFindings) -> list[str]:
    return [name for name in MEASURES if any(r.measure == name for r in findings.results)]


def _figures(found: dict[str, float], measures: Sequence[str]) -> list[str]:
    return [f"{found[name]:.2f}" if name in found else "" for name in measures]


def _trial_rows(trials: Iterable[DefenceTrial], measures: Sequence[str]) -> Iterator[list[str]]:
    for trial in trials:
        leak, scores = trial.leak, (f"{trial.score:.3f}", f"{trial.bundle_score:.3f}")
        yield [
            *(str(trial.setting), f"{leak.recovery:.2f}", *_figures(leak.measures, measures)),
            *(*scores, f"{100 * trial.cost:.1f}", f"{trial.dcs:.3f}"),
        ]
        if leak.controls:
            yield ["  shuffled", "", *_figures(leak.controls, measures), "", "", "", ""]


def _tables(findings: SplitFindings | PooledFindings) -> dict[str, list[list[str]]]:
    """By title. The first row has the columns' names, and the second column is recovery."""
    measures = _taken(findings)
    names = ["Recovery", *(_TITLES[name] for name in measures)]
    if isinstance(findings, SplitFindings):
        head = ["Setting", *names, "Score", "Bundle", "Cost", "DCS"]
        return {
            f"Ranking, after {findings.effort.steps:,} steps": [
                head,
                *_trial_rows(findings.ranking, measures),
            ],
            f"Confirmed on the test rows, after {findings.confirming_effort.steps:,} steps": [
                head,
                *_trial_rows(findings.confirmed, measures),
            ],
        }
    rows = [["View", *names, "Score"]]
    for view in findings.views:
        found = (f"{view.leak.recovery:.2f}", *_figures(view.leak.measures, measures))
        rows.append([f"round {view.round}, layer {view.layer}", *found, f"{view.score:.3f}"])
        rows.append(["  shuffled", "", *_figures(view.leak.controls, measures), ""])
    return {"What a host recovers": rows}


def _gaps(findings: ActivationFindings) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for gap in findings.not_measured:
        by_reason.setdefault(gap.reason, []).append(gap.measure or gap.defence)
    return [f"Not measured: {', '.join(names)}. {why}" for why, names in by_reason.items()]


def summary(findings: SplitFindings | PooledFindings) -> str:
    lines = []
    for title, rows in _tables(findings).items():
        cells = (f"{name:20}{''.join(f'{cell:>9}' for cell in others)}" for name, *others in rows)
        lines += [f"{title} (score: {findings.metric})", *map(str.rstrip, cells), ""]
    lines += [*_gaps(findings), *findings.verdict, NO_PROOF]
    if isinstance(findings, SplitFindings):
        lines += ["", *findings.job_lines, ""]
    return "\n".join(lines)


def _html_table(rows: list[list[str]]) -> str:
    def cells(name: str, recovery: str, *others: str) -> list[str]:
        bar = gauge(float(recovery), "var(--leak)") if recovery else ""
        return [escape(name).replace("  ", "&emsp;"), bar, recovery, *others]

    head, *body = rows
    return table([head[0], "", *head[1:]], (cells(*row) for row in body))


def _excerpts(leaks: Iterable[tuple[str, Leak]]) -> str:
    rows = []
    for name, leak in leaks:
        for place, excerpt in enumerate(leak.excerpts):
            said = set(excerpt.original.split())
            words = (
                f"<mark>{escape(word)}</mark>" if word in said else escape(word)
                for word in excerpt.recovered.split()
            )
            rows.append(["" if place else escape(name), escape(excerpt.original), " ".join(words)])
    shown = f'<div class="excerpts">{table(("", "Original", "Recovered"), rows)}</div>'
    warning = paragraphs("These are rows of your data. Keep this page as private as they are.")
    return section("Recovered text", warning, shown) if rows else ""


def _chart(findings: SplitFindings) -> str:
    series = []
    for index, name in enumerate([NONE, *DEFENCES]):
        trials = [trial for trial in findings.ranking if trial.setting.defence == name]
        trials.sort(key=lambda trial: trial.setting.strength or 0)
        points = [
            Point(t.leak.recovery, t.score, str(t.setting)) for t in trials if is_finite(t.score)
        ]
        if points:
            title = DEFENCES[name].title if index else "No defence"
            series.append(Series(title, points, colour(index - 1) if index else "currentColor"))
    if not series:
        return ""
    title = f"Score ({findings.metric}) against recovery"
    x = Axis("{:.0%}".format, "Recovery", includes=(0, 1), prefix="recovery ")
    y = Axis("{:.4g}".format)
    how = paragraphs("A line joins one defence's strengths. Further left, it hides more.")
    key = legend((each.name, each.colour) for each in series)
    return section(title, how, line_chart(title, series, x, y), key)


def _shown_leaks(findings: SplitFindings | PooledFindings) -> Iterator[tuple[str, Leak]]:
    """Of a split job: no defence, then each defence at its best strength."""
    if isinstance(findings, PooledFindings):
        yield from ((f"round {v.round}, layer {v.layer}", v.leak) for v in findings.views)
        return
    best: dict[str, DefenceTrial] = {}
    for trial in [undefended(findings.ranking), *findings.ranking]:
        best.setdefault(trial.setting.defence, trial)
    yield from ((str(trial.setting), trial.leak) for trial in best.values())


def render_audit(findings: SplitFindings | PooledFindings) -> str:
    said = f'<div class="verdict">{paragraphs(*findings.verdict)}</div>'
    how, subtitle, chart = [NO_PROOF, _RECOVERY], findings.method, ""
    if isinstance(findings, SplitFindings):
        lines = escape("\n".join(findings.job_lines))
        said, subtitle, chart = f"{said}<pre>{lines}</pre>", findings.cut, _chart(findings)
        how.append(_RANKING)
    parts = [
        section("Findings", said),
        chart,
        section("How to read this", paragraphs(*how, *_gaps(findings))),
        *(section(title, _html_table(rows)) for title, rows in _tables(findings).items()),
        _excerpts(_shown_leaks(findings)),
        notes_section(findings.notes),
    ]
    title = f"edgefl audit: {findings.model}, {findings.task}"
    return page(title, subtitle, parts, _STYLE)
