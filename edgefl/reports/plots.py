"""A model's answers beside the truth: alarms over time, forecasts, numbers, and labels."""

from collections.abc import Iterable, Sequence
from html import escape

from msgspec import Struct, convert

from edgefl.charts import Axis, Point, Series, colour, is_finite, line_chart
from edgefl.reports import pages
from edgefl.reports.curves import Report

LOWEST_SCORE = 0.1  # on the log scale
_ALARM, _TRUTH, _RIGHT = "#d9412b", "#8792a2", "#1f6fd0"
_NUMBER = Axis("{:,.6g}".format)

Numbers = list[float | None]  # JSON has null where a model diverged


class _Plot(Struct, tag_field="kind"):
    name: str

    def titled(self, title: str) -> str:
        return f"{title}: {self.name}" if self.name else title

    def section(self, title: str, series: Sequence[Series], x: Axis, y: Axis) -> str:
        title = self.titled(title)
        if not (series := [each for each in series if each.points]):
            return ""
        key = pages.legend({each.name: each.colour for each in series}.items())
        return pages.section(title, line_chart(title, series, x, y), key)


class Alarms(_Plot, tag="alarms"):
    """Anomaly scores by row, and which rows the data marks as faults."""

    rows: list[int]
    scores: Numbers
    faults: list[bool]

    def html(self) -> str:
        scores = [Point(x, max(y, LOWEST_SCORE)) for x, y, _ in _points(self.rows, self.scores)]
        faults = (row for row, is_fault in zip(self.rows, self.faults, strict=False) if is_fault)
        series = [
            Series("Score", scores, colour(0)),
            Series(
                "Threshold, dashed", _points(self.rows[:1] + self.rows[-1:], [1, 1]), _ALARM, True
            ),
            Series("Alarm", [point for point in scores if point.y > 1], _ALARM, joined=False),
            Series("Marked fault", [Point(x, LOWEST_SCORE) for x in faults], _TRUTH, joined=False),
        ]
        x = Axis("{:,.0f}".format, "Row of the test data", whole=True, prefix="row ")
        return self.section("Anomaly score", series, x, Axis("{:,.3g}".format, log=True))


class Forecast(_Plot, tag="forecast"):
    """One column: the end of a window, what followed, and what was forecast."""

    before: Numbers
    true: Numbers
    lower: Numbers
    prediction: Numbers
    upper: Numbers

    def html(self) -> str:
        rows = range(1 - len(self.before), len(self.true) + 1)
        ahead = rows[len(self.before) :]
        series = [
            Series("Truth", _points(rows, self.before + self.true), _TRUTH),
            Series("Forecast", _points(ahead, self.prediction), colour(0)),
            *(
                Series("10 to 90%, dashed", _points(ahead, bound), colour(0), reference=True)
                for bound in (self.lower, self.upper)
            ),
        ]
        return self.section("Forecast", series, Axis("{:,.0f}".format, "Rows ahead"), _NUMBER)


class Regression(_Plot, tag="regression"):
    """Test examples' true and predicted targets."""

    pairs: list[tuple[float, float | None]]

    def html(self) -> str:
        true = [each for each, _ in self.pairs]
        ends = sorted({*sorted(true)[:1], *sorted(true)[-1:]})
        series = [
            Series("Exact", _points(ends, ends), _TRUTH, reference=True),
            Series("Predicted", _points(true, (y for _, y in self.pairs)), colour(0), joined=False),
        ]
        x = _NUMBER._replace(title="True", prefix="true ")
        return self.section("Predicted against true", series, x, _NUMBER)


class Confusion(_Plot, tag="confusion"):
    """Counts by true label and then by predicted one. Beyond `labels`, all others are summed."""

    labels: list[str]
    counts: list[list[int]]

    def html(self) -> str:
        names = [*self.labels, "(others)"][: len(self.counts)]
        rows = [
            [escape(name), *(_count(n, sum(row), at == true) for at, n in enumerate(row))]
            for true, (name, row) in enumerate(zip(names, self.counts, strict=False))
        ]
        table = f'<div class="wide confusion">{pages.table(["", *names], rows)}</div>'
        key = pages.paragraphs("Each row is a true label, and each column a predicted one.")
        return pages.section(self.titled("Confusion matrix"), table, key)


def _count(count: int, total: int, is_right: bool) -> str:
    opacity = round(24 + 140 * count / max(1, total)) if count else 0
    fill = f"{_RIGHT if is_right else _ALARM}{opacity:02x}"
    return f'<span style="background:{fill}">{f"{count:,}" if count else "&middot;"}</span>'


class Mistake(Struct):
    """A scored example that got another label than its own."""

    input: str
    true: str
    predicted: str
    confidence: float | None
    jpeg: str = ""  # in base64

    def cells(self) -> list[str]:
        picture = self.jpeg and f'<img alt="" src="data:image/jpeg;base64,{escape(self.jpeg)}">'
        sure = "" if self.confidence is None else f"{self.confidence:.0%}"
        return [picture + escape(self.input), escape(self.true), escape(self.predicted), sure]


class Mistakes(_Plot, tag="mistakes"):
    """The examples whose own label got the lowest chance."""

    examples: list[Mistake]

    def html(self) -> str:
        titles = ["Input", "True", "Predicted", "Sure"]
        table = pages.table(titles, [each.cells() for each in self.examples])
        return pages.section(self.titled("Worst mistakes"), f'<div class="mistakes">{table}</div>')


Plots = list[Alarms | Forecast | Regression | Confusion | Mistakes]


def plot_sections(report: Report) -> str:
    sections = [plot.html() for plot in convert(report.get("plots", []), Plots)]
    return "".join(pages.side_by_side(*sections[n : n + 2]) for n in range(0, len(sections), 2))


def _points(xs: Iterable[float], ys: Iterable[float | None]) -> list[Point]:
    return [Point(x, y) for x, y in zip(xs, ys, strict=False) if y is not None and is_finite(y)]
