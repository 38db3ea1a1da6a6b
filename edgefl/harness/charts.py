"""Charts as inline SVG and HTML. Every text is escaped here."""

import math
from collections.abc import Callable, Sequence
from html import escape

Point = tuple[float, float]

_WIDTH, _HEIGHT = 480, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 456, 14, 224
_MOST_POINTS = 400
_MOST_DOTS = 60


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


def line_chart(
    points: Sequence[Point],
    title: str,
    x_title: str,
    show_x: Callable[[float], str],
    show_y: Callable[[float], str],
) -> str:
    """The x axis counts whole things from zero."""
    stride = math.ceil(len(points) / _MOST_POINTS)
    points = [*points[:-1:stride], points[-1]]
    xs = _ticks(0, max(x for x, _ in points), whole=True)
    ys = _ticks(min(y for _, y in points), max(y for _, y in points), whole=False)

    def across(x: float) -> str:
        return f"{_LEFT + x / xs[-1] * (_RIGHT - _LEFT):.1f}"

    def down(y: float) -> str:
        return f"{_BOTTOM - (y - ys[0]) / (ys[-1] - ys[0]) * (_BOTTOM - _TOP):.1f}"

    def text(x: object, y: object, anchor: str, words: str) -> str:
        return f'<text x="{x}" y="{y}" dy=".35em" text-anchor="{anchor}">{escape(words)}</text>'

    parts = [f'<path class="grid" d="M{_LEFT} {down(y)}H{_RIGHT}"/>' for y in ys]
    parts += [text(_LEFT - 8, down(y), "end", show_y(y)) for y in ys]
    parts += [text(across(x), _BOTTOM + 15, "middle", show_x(x)) for x in xs]
    parts.append(text((_LEFT + _RIGHT) / 2, _HEIGHT - 9, "middle", x_title))
    path = " ".join(f"{across(x)},{down(y)}" for x, y in points)
    parts.append(f'<polyline class="curve" points="{path}"/>')
    dot = "dot" if len(points) <= _MOST_DOTS else "dot hidden"
    parts += [
        f'<circle class="{dot}" cx="{across(x)}" cy="{down(y)}" r="3">'
        f"<title>{escape(show_x(x))}: {escape(show_y(y))}</title></circle>"
        for x, y in points
    ]
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(parts)}</svg>"
    )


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
