"""The frame of an audit's page, which has no script and loads nothing."""

from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files

LEAK_COLOUR = "#d9662b"

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_STYLE = """
section p + p, table + p { margin-top: 8px; }
dt + dd { font-size: 19px; }
.gauge { position: relative; height: 15px; border-radius: 3px; background: var(--rule); }
.gauge i { display: block; height: 100%; border-radius: 3px; }
.gauge b { position: absolute; top: -3px; bottom: -3px; border-left: 2px solid var(--ink); }
"""


def paragraphs(texts: Iterable[str]) -> str:
    return "".join(f"<p>{escape(text)}</p>" for text in texts)


def section(title: str, *parts: str) -> str:
    return f"<section><h2>{escape(title)}</h2>{''.join(parts)}</section>"


def table(titles: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    """The cells are HTML."""
    head = "".join(f"<th>{escape(title)}</th>" for title in titles)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def card(title: str, lines: Iterable[str]) -> str:
    values = "".join(f"<dd>{escape(line)}</dd>" for line in lines)
    return f"<div><dt>{escape(title)}</dt>{values}</div>"


def document(
    title: str, subtitle: str, parts: Iterable[str], notes: Iterable[str], style: str
) -> str:
    shared = files("edgefl.harness").joinpath("report.css").read_text(encoding="utf-8")
    title, items = escape(title), "".join(f"<li>{escape(note)}</li>" for note in notes)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<link rel="icon" href="data:,">
<style>{shared}{_STYLE}{style}</style>
</head>
<body><main>
<header><h1>{title}</h1><p>{escape(subtitle)}</p></header>
{"".join(parts)}
{section("Notes", f'<ul class="notes">{items}</ul>')}
</main></body>
</html>
"""
