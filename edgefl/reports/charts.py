"""Charts as inline SVG and HTML. Every text is escaped here."""

import math
from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import NamedTuple

Point = tuple[float, float]
Show = Callable[[float], str]

_WIDTH, _HEIGHT = 480, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 456, 14, 224
_MAX_POINTS = 400
_MAX_DOTS = 60


def colour(index: int) -> str:
    """The golden angle keeps neighbours apart, however many there are."""
    return f"hsl({(212 + index * 137.5) % 360:.0f} 58% {(52, 64, 44)[index % 3]}%)"


def _ticks(low: float, high: float, whole: bool) -> list[float]:
    """Round values that span the range."""
    span = max(high - low, abs(high) * 1e-3) or 1
    power = 10.0 ** math.floor(math.log10(span / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 6)
    step = max(step, 1) if whole else step
    first = math.floor(low / step)
    return [step * count for count in range(first, max(math.ceil(high / step), first + 1) + 1)]


class _Axes(NamedTuple):
    """Their ticks. The x axis starts at zero."""

    xs: list[float]
    ys: list[float]

    def across(self, x: float) -> str:
        return f"{_LEFT + x / self.xs[-1] * (_RIGHT - _LEFT):.1f}"

    def down(self, y: float) -> str:
        low, high = self.ys[0], self.ys[-1]
        return f"{_BOTTOM - (y - low) / (high - low) * (_BOTTOM - _TOP):.1f}"

    def path(self, points: Iterable[Point]) -> str:
        return " ".join(f"{self.across(x)},{self.down(y)}" for x, y in points)

    def dot(self, point: Point, tip: str, attributes: str) -> str:
        place = f'cx="{self.across(point[0])}" cy="{self.down(point[1])}"'
        return f"<circle {attributes} {place}><title>{escape(tip)}</title></circle>"

    def around(self, marks: list[str], title: str, x_title: str, show_x: Show, show_y: Show) -> str:
        def text(x: object, y: object, anchor: str, words: str) -> str:
            return f'<text x="{x}" y="{y}" dy=".35em" text-anchor="{anchor}">{escape(words)}</text>'

        parts = [f'<path class="grid" d="M{_LEFT} {self.down(y)}H{_RIGHT}"/>' for y in self.ys]
        parts += [text(_LEFT - 8, self.down(y), "end", show_y(y)) for y in self.ys]
        parts += [text(self.across(x), _BOTTOM + 15, "middle", show_x(x)) for x in self.xs]
        parts.append(text((_LEFT + _RIGHT) / 2, _HEIGHT - 9, "middle", x_title))
        return (
            f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
            f"{''.join([*parts, *marks])}</svg>"
        )


def line_chart(
    points: Sequence[Point], title: str, x_title: str, show_x: Show, show_y: Show
) -> str:
    """The x axis counts whole things from zero."""
    stride = math.ceil(len(points) / _MAX_POINTS)
    points = [*points[:-1:stride], points[-1]]
    xs = _ticks(0, max(x for x, _ in points), whole=True)
    axes = _Axes(xs, _ticks(min(y for _, y in points), max(y for _, y in points), whole=False))
    dot = "dot" if len(points) <= _MAX_DOTS else "dot hidden"
    marks = [f'<polyline class="curve" points="{axes.path(points)}"/>']
    marks += [
        axes.dot((x, y), f"{show_x(x)}: {show_y(y)}", f'class="{dot}" r="3"') for x, y in points
    ]
    return axes.around(marks, title, x_title, show_x, show_y)


class Series(NamedTuple):
    name: str
    fill: str
    points: Sequence[tuple[float, float, str]]  # each with its own name


def scatter_chart(series: Sequence[Series], title: str, x_title: str) -> str:
    """The x axis is a share. A thin line joins the points of each series."""
    heights = [y for each in series for _, y, _ in each.points]
    axes = _Axes(_ticks(0, 1, whole=False), _ticks(min(heights), max(heights), whole=False))
    marks = []
    for _, fill, points in series:
        path = axes.path((x, y) for x, y, _ in points)
        marks.append(f'<polyline points="{path}" style="fill:none;stroke:{fill};opacity:.6"/>')
        marks += [
            axes.dot((x, y), f"{name}: {x:.0%}, {y:.3f}", f'r="3.5" style="fill:{fill}"')
            for x, y, name in points
        ]
    return axes.around(marks, title, x_title, "{:.0%}".format, "{:.4g}".format)


def stacked_bar(parts: Sequence[tuple[str, float, str]], length: float = 1.0) -> str:
    """Parts are (tooltip, size, colour). `length` is the share of the room that the bar fills."""
    total = sum(size for _, size, _ in parts)
    spans = "".join(
        f'<i style="width:{size / total:.3%};background:{fill}" title="{escape(tip)}"></i>'
        for tip, size, fill in parts
        if size > 0
    )
    return f'<div class="bar" style="width:{length:.2%}">{spans}</div>'


def legend(entries: Sequence[tuple[str, str]]) -> str:
    items = "".join(
        f'<li><i style="background:{fill}"></i>{escape(name)}</li>' for name, fill in entries
    )
    return f'<ul class="legend">{items}</ul>'


def gauge(value: float, mark: float, fill: str) -> str:
    """A bar from 0 to 1, with a line at `mark`."""
    return (
        f'<div class="gauge"><i style="width:{value:.2%};background:{fill}"></i>'
        f'<b style="left:{mark:.2%}"></b></div>'
    )
