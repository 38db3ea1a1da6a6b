"""What the audits' pages have in common."""

from collections.abc import Iterable
from html import escape

from edgefl.reports.pages import notes_section, page

LEAK_COLOUR = "#d9662b"

_STYLE = """
section p + p, table + p { margin-top: 8px; }
dt + dd { font-size: 19px; }
.gauge { position: relative; height: 15px; border-radius: 3px; background: var(--rule); }
.gauge i { display: block; height: 100%; border-radius: 3px; }
.gauge b { position: absolute; top: -3px; bottom: -3px; border-left: 2px solid var(--ink); }
"""


def paragraphs(texts: Iterable[str]) -> str:
    return "".join(f"<p>{escape(text)}</p>" for text in texts)


def card(title: str, lines: Iterable[str]) -> str:
    values = "".join(f"<dd>{escape(line)}</dd>" for line in lines)
    return f"<div><dt>{escape(title)}</dt>{values}</div>"


def document(
    title: str, subtitle: str, parts: Iterable[str], notes: Iterable[str], style: str
) -> str:
    return page(title, subtitle, f"{''.join(parts)}\n{notes_section(notes)}", _STYLE + style)
