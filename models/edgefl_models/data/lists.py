"""Cells that hold a list: words, tags, labels or messages. In a table, such a cell is its text."""

import ast
import json
import re
import warnings
from typing import Any

from edgefl_models.data.lines import is_damaged

# Python and pandas put commas between the items, and NumPy only spaces.
_ITEM = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|[+-]?[\d.]+""")
_BETWEEN_ITEMS = ", \t\n"
_BETWEEN_LABELS = re.compile(r"[,;|]")
_FAILURES = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def list_cell(items: object) -> str:
    """The text of a list. An array may stand for any list in it."""
    return json.dumps(items, ensure_ascii=False, default=_plain)


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def parse_list(cell: str) -> list[Any] | None:
    """A list as JSON, Python or NumPy writes it, or else None. Nothing in it is run."""
    if not ((cell := cell.strip()).startswith("[") and cell.endswith("]")):
        return None
    try:
        items = _parsed(cell)
        return items if isinstance(items, list) and not is_damaged(_strings(items)) else None
    except _FAILURES:
        return None


def _parsed(cell: str) -> object:
    try:
        return json.loads(cell)
    except ValueError:
        inner = cell[1:-1].strip(_BETWEEN_ITEMS)
    if inner.startswith("{"):
        return _literal(cell)
    items, place = [], 0
    while place < len(inner):
        if inner[place] in _BETWEEN_ITEMS:
            place += 1
        elif item := _ITEM.match(inner, place):
            items.append(_literal(item[0]))
            place = item.end()
        else:
            return None
    return items


def _literal(text: str) -> object:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of an unknown escape
        return ast.literal_eval(text)


def _strings(value: object) -> str:
    if isinstance(value, list | tuple | dict):
        return "".join(map(_strings, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, str) else ""


def _items(cell: str) -> list[str] | None:
    if (items := parse_list(cell)) is None:
        return None
    return ["" if item is None else str(item).strip() for item in items]


def words_of(cell: str) -> list[str]:
    """A list's items, or what stands between a text's spaces."""
    return cell.split() if (items := _items(cell)) is None else items


def labels_of(cell: str) -> list[str]:
    """A list's items, or what stands between a text's commas, semicolons or bars."""
    if (items := _items(cell)) is None:
        is_bracketed = (cell := cell.strip()).startswith("[") and cell.endswith("]")
        items = _BETWEEN_LABELS.split(cell[1:-1] if is_bracketed else cell)
    return [label for item in items if (label := item.strip())]
