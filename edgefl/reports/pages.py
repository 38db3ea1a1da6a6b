"""The parts of a report's or an audit's page: one file, which has no script and loads nothing.

Every argument is text, and is escaped here, unless its function says that it is HTML.
"""

from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
# Repeated, it outranks the rules by which a notebook styles every table and heading.
_SCOPE = ".edgefl-report" * 3


def section(title: str, *parts: str) -> str:
    """The parts are HTML."""
    return f"<section><h2>{escape(title)}</h2>{''.join(parts)}</section>"


def side_by_side(*sections: str) -> str:
    """The sections are HTML."""
    return f'<div class="pair">{"".join(sections)}</div>'


def paragraphs(*texts: str) -> str:
    return _each("p", texts)


def table(titles: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    """The cells are HTML."""
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><thead><tr>{_each('th', titles)}</tr></thead><tbody>{body}</tbody></table>"


def cards(figures: Iterable[Sequence[str]]) -> str:
    """Each figure is a title, a value and any notes."""
    each = (f"<div><dt>{escape(title)}</dt>{_each('dd', rest)}</div>" for title, *rest in figures)
    return f'<dl class="headline">{"".join(each)}</dl>'


def notes_section(notes: Sequence[str], title: str = "Notes") -> str:
    return section(title, f'<ul class="notes">{_each("li", notes)}</ul>') if notes else ""


def swatch(name: str, fill: str) -> str:
    return f'<i class="swatch" style="background:{fill}"></i>{escape(name)}'


def legend(entries: Iterable[tuple[str, str]]) -> str:
    """Each entry is a name and its colour."""
    return f'<ul class="legend">{"".join(f"<li>{swatch(*entry)}</li>" for entry in entries)}</ul>'


def stacked_bar(parts: Sequence[tuple[str, float, str]], length: float = 1.0) -> str:
    """Parts are (tooltip, size, colour). `length` is the share of the room that the bar fills."""
    total = sum(size for _, size, _ in parts)
    spans = "".join(
        f'<i style="width:{size / total:.3%};background:{fill}" title="{escape(tip)}"></i>'
        for tip, size, fill in parts
        if size > 0
    )
    return f'<div class="bar" style="width:{length:.2%}">{spans}</div>'


def gauge(value: float, fill: str, mark: float | None = None) -> str:
    """A bar from 0 to 1, with a line at `mark`."""
    line = "" if mark is None else f'<b style="left:{mark:.2%}"></b>'
    return f'<div class="gauge"><i style="width:{value:.2%};background:{fill}"></i>{line}</div>'


def page(title: str, subtitle: str, parts: Iterable[str], style: str = "") -> str:
    """The parts are HTML, and `style` is CSS."""
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title>
<link rel="icon" href="data:,">
<style>{_shared_style()}{style}</style>
</head>
<body class="page"><main class="content">{_content(title, subtitle, parts)}</main></body>
</html>
"""


def fragment(title: str, subtitle: str, parts: Iterable[str]) -> str:
    """The same page as an element of another. Its CSS is nested, and so reaches nothing outside."""
    style = f"{_SCOPE} {{ :where(:not(svg *)) {{ all: revert; }} {_shared_style()} }}"
    content = f'<div class="content">{_content(title, subtitle, parts)}</div>'
    return (
        f'<div class="edgefl-report"><style>{style}</style><div class="page">{content}</div></div>'
    )


def _each(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _content(title: str, subtitle: str, parts: Iterable[str]) -> str:
    header = f"<header><h1>{escape(title)}</h1>{paragraphs(subtitle)}</header>"
    return "\n".join([header, *parts])


def _shared_style() -> str:
    return files(__package__).joinpath("report.css").read_text(encoding="utf-8")
