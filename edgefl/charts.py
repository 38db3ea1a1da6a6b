"""Line charts as SVG, for the reports and the dashboard.

leather draws them. It builds an XML tree, so text is escaped, and it writes no `style` attribute,
which the dashboard's Content-Security-Policy would refuse. Each page's CSS gives fonts and colours.
"""

import decimal
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import leather

MAX_POINTS = 400
MAX_DOTS = 30

_FRACTIONS = ("accuracy", "balanced_accuracy", "macro_f1", "f1", "exact_match")
_PIXELS_PER_LABEL = 70


def is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def format_score(metric: str | None, value: float | None) -> str:
    if value is None or not is_finite(value):
        return "none"
    is_fraction = metric in _FRACTIONS and value < 2  # a chart's top tick may pass 1
    return f"{100 * value:.4g}%" if is_fraction else f"{value:.4g}"


def colour(index: int) -> str:
    """The golden angle keeps neighbours apart, however many there are."""
    return f"hsl({(212 + index * 137.5) % 360:.0f} 58% {(52, 64, 44)[index % 3]}%)"


class Point(NamedTuple):
    """One measurement. Its tooltip gives its name, or else that of its series."""

    x: float
    y: float
    name: str = ""


class Series(NamedTuple):
    """One line of a chart. A `reference` is a level to compare with: dashed, and without dots."""

    name: str
    points: Sequence[Point]
    colour: str = "currentColor"
    reference: bool = False
    joined: bool = True  # or dots alone


class Axis(NamedTuple):
    """One direction of a chart: its scale, and how its values are written."""

    write: Callable[[float], str]
    title: str | None = None
    includes: tuple[float, ...] = ()  # values that the scale spans whatever the data, such as 0
    whole: bool = False  # ticks only at whole numbers
    log: bool = False
    prefix: str = ""  # comes before a value in a tooltip

    def position(self, value: float) -> float:
        return math.log10(value) if self.log else value

    def label(self, position: decimal.Decimal, index: int, count: int) -> str:
        return self.write(10 ** float(position) if self.log else float(position))


ROUNDS = Axis("{:,.0f}".format, whole=True, prefix="round ")


class _Scale(leather.Linear):
    def __init__(self, axis: Axis, values: Sequence[float], max_ticks: int) -> None:
        positions = [axis.position(value) for value in (*values, *axis.includes)]
        low, high, whole = min(positions), max(positions), axis.whole or axis.log
        if whole:
            low, high = math.floor(low), max(math.ceil(high), math.floor(low) + 1)
        elif low == high == 0:
            high = 1
        else:  # leather cannot scale a flat line
            low = min(low, high - abs(high) / 100)
        with decimal.localcontext(decimal.Context(prec=330)):  # the digits of any float
            super().__init__(low, high)
        ticks = [tick for tick in self.ticks() if not whole or tick == int(tick)]
        self.labelled = (
            ticks[:: math.ceil(len(ticks) / max_ticks)] if len(ticks) > 1 else [low, high]
        )

    def project(self, value: float, range_min: float, range_max: float) -> float:
        return round(float(super().project(value, range_min, range_max)), 1)


class _Curve(leather.Dots):
    """A line whose dots have tooltips. The page writes the legend, as HTML wraps and SVG cannot."""

    def __init__(self, series: Series, index: int) -> None:
        super().__init__("currentColor")
        self._lines = [leather.Line("currentColor")] * series.joined
        dense = series.joined and len(series.points) > MAX_DOTS
        kinds = f"curve curve-{index}{' dense' * dense}{' reference' * series.reference}"
        self._attributes = {"class": kinds, "color": series.colour}

    def to_svg(self, *canvas: Any) -> Element:
        *_, series, _palette = canvas
        dots, group = super().to_svg(*canvas), Element("g", self._attributes)
        for dot, datum in zip(dots, series.data(), strict=True):
            SubElement(dot, "title").text = datum.row.name
        group.extend([*(line.to_svg(*canvas) for line in self._lines), dots])
        return group

    def legend_to_svg(self, series: Any, palette: Any) -> list[Any]:
        return []


def line_chart(
    title: str, series: Sequence[Series], x: Axis, y: Axis, width: int = 480, height: int = 270
) -> str:
    """An `svg` element. Every series needs a point, and every point finite values."""
    chart = leather.Chart()
    for index, each in enumerate(series):
        stride = math.ceil(len(each.points) / MAX_POINTS)
        placed = []
        for point in [*each.points[:-1:stride], each.points[-1]]:
            where = f"{x.prefix}{x.write(point.x)}"
            tooltip = f"{point.name or each.name}, {where}: {y.write(point.y)}"
            placed.append(Point(x.position(point.x), y.position(point.y), tooltip))
        chart.add_series(leather.Series(placed), _Curve(each, index))
    points = [point for each in series for point in each.points]
    x_scale = _Scale(x, [point.x for point in points], max(2, width // _PIXELS_PER_LABEL))
    y_scale = _Scale(y, [point.y for point in points], max_ticks=10)
    chart.set_x_scale(x_scale)
    chart.set_y_scale(y_scale)
    chart.add_x_axis(x_scale.labelled, x.label, x.title)
    chart.add_y_axis(y_scale.labelled, y.label, y.title)
    # leather leaves a margin all round, and room for a legend. The view crops both.
    margin = round(width * leather.theme.margin)
    top = margin - 10 + (18 if len(series) > 1 else 0)
    view = f"{margin} {top} {width} {height}"
    svg = Element("svg", {"viewBox": view, "role": "img", "aria-label": title})
    svg.append(chart.to_svg_group(width + 2 * margin - 24, top + height + margin - 4))
    return tostring(svg, encoding="unicode")
