"""The rows in the messages that sensors publish."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any

from edgefl_models.data import Columns
from edgefl_models.data.json_lines import MAX_DEPTH, cell_of, parse_json
from edgefl_models.data.lines import BadRow, check_intact, shown
from edgefl_models.data.media import MAX_SENT_BYTES, as_inline, inline, suffix_of_content
from edgefl_models.data.names import folded, listed
from edgefl_models.data.numbers import parse_numbers
from edgefl_models.serving.streams.series import MAX_SERIES, Cells

MAX_PAYLOAD_BYTES = 2**18
MAX_KEYS = 4096
MAX_KEY_CHARACTERS = 256
MAX_BARE_CHARACTERS = 1024
OWN_ANSWER = "an answer"
NO_READING = "no reading"
# After a pause of this share of a period, the parts that wait are of a row that lost one.
STALE_SHARE, STALE_AFTER_S = 0.6, 0.5

_folded = lru_cache(maxsize=1024)(folded)


@dataclass
class _Parts:
    """The cells of a row that comes with a topic for each, and when each column last came."""

    cells: Cells = field(default_factory=dict)
    heard: dict[str, float] = field(default_factory=dict)
    stale_at: float = math.inf


class PayloadReader:
    """The reader of JSON objects, lists of them, bare values, and pictures or recordings.

    A column is found by its whole name, as in `ENERGY.Power`, or by an end that only it has.
    """

    def __init__(self, columns: Columns, others: Sequence[str], lists: Sequence[str] = ()) -> None:
        """`others` are read where they are given. Unless the job fills, each input must be."""
        names = (*columns.text, *columns.numbers)
        self._columns, self._fills = columns, bool(columns.timing and columns.timing.fill)
        self._inputs = [name for name in names if name not in columns.optional]
        self._names = {folded(name): name for name in (*others, columns.time, *names) if name}
        self._lists = set(map(folded, (*columns.lists, *lists)))
        self._parts: OrderedDict[str, _Parts] = OrderedDict()
        self.max_bytes = MAX_SENT_BYTES if columns.paths else MAX_PAYLOAD_BYTES

    def rows(self, topic: str, payload: bytes, now: float) -> list[tuple[str, Cells]]:
        """Each with the topic of its series. No cell is left a path. Raises BadRow."""
        if len(payload) > self.max_bytes:
            raise BadRow("payload too large", f"it has over {self.max_bytes:,} bytes.")
        if (paths := self._columns.paths) and suffix_of_content(payload):
            return [(topic, {paths[0]: inline(payload)})]
        rows = self._rows(topic, payload, now)
        for _, cells in rows if paths else ():
            cells |= {name: as_inline(cells[name].strip()) for name in paths}
        return rows

    def _rows(self, topic: str, payload: bytes, now: float) -> list[tuple[str, Cells]]:
        check_intact(text := payload.decode("utf-8-sig", "surrogateescape").strip(" \t\r\n\0"))
        if not text:
            raise BadRow(NO_READING, "it is empty.")
        if text[0] not in '{["':
            return self._bare(topic, text, now)
        value = parse_json(text)
        if isinstance(value, str):
            return self._bare(topic, cell_of("value", value), now)
        objects = value if isinstance(value, list) else [value]
        if not all(isinstance(each, tuple) for each in objects):
            raise BadRow("not a JSON object", "it is a list of values without names.")
        return [row for each in objects for row in self._object(topic, each, now)]

    def _object(self, topic: str, pairs: object, now: float) -> list[tuple[str, Cells]]:
        leaves = list(islice(_leaves(pairs, self._lists), MAX_KEYS + 1))
        if len(leaves) > MAX_KEYS:
            raise BadRow("payload too large", f"it has over {MAX_KEYS:,} values.")
        values = dict(leaves)
        if "topic" in values and any(key.partition(".")[0] == "prediction" for key in values):
            raise BadRow(OWN_ANSWER, "it is an answer, not a reading.")
        cells = {
            name: cell_of(key, values[key], takes_list=True)
            for name, key in self._keys(values).items()
        }
        lacking = [name for name in self._inputs if name not in cells]
        if len(lacking) == len(self._inputs) and "value" in values:
            return self._bare(topic, cell_of("value", values["value"]), now, cells)
        if len(lacking) == len(self._inputs):
            raise BadRow(NO_READING, f"it has none of {listed(lacking)}.")
        if lacking and not self._fills:
            raise BadRow(
                "missing input", f"it lacks {listed(lacking)}. data.fill would allow that."
            )
        return [(topic, cells)]

    def _keys(self, values: dict[str, object]) -> dict[str, str]:
        """The key of each of the job's columns."""
        whole: dict[str, str] = {}
        ends: dict[str, list[str]] = {}
        for key in values:
            if name := self._names.get(end := _folded(key)):
                whole[name] = key if key == name else whole.get(name, key)
            for _ in range(MAX_DEPTH if not name else 0):
                if not (end := end.partition(".")[2]):
                    break
                if end in self._names:
                    ends.setdefault(self._names[end], []).append(key)
        for name, keys in ends.items():
            if len(keys) > 1 and name not in whole and name in self._inputs:
                raise BadRow("repeated key", f"{shown(name)} could be any of {listed(keys)}.")
        return {name: keys[0] for name, keys in ends.items() if len(keys) == 1} | whole

    def _bare(
        self, topic: str, cell: str, now: float, others: Cells | None = None
    ) -> list[tuple[str, Cells]]:
        """It is a job's only input, or else the column that the topic's last level names."""
        if len(self._inputs) == 1:
            return [(topic, {**(others or {}), self._inputs[0]: cell})]
        series, _, level = topic.rpartition("/")
        if sum(map(len, [topic, cell, *(others or {}).values()])) > MAX_BARE_CHARACTERS:
            raise BadRow(
                NO_READING, f"it is no row, and has over {MAX_BARE_CHARACTERS:,} characters."
            )
        if not (name := self._names.get(folded(level))):
            advice = f"A bare value needs a topic that ends in one of {listed(self._inputs)}."
            raise BadRow(NO_READING, f"it is no JSON object. {advice}")
        if name in self._columns.numbers:  # a bad one must not spoil the row's other parts
            for bad in parse_numbers([cell], name, ".", self._columns.missing)[1].values():
                raise bad
        parts = self._parts.setdefault(series, _Parts())
        self._parts.move_to_end(series)
        if len(self._parts) > MAX_SERIES:
            self._parts.popitem(last=False)
        if now > parts.stale_at:
            parts.cells = {}
        period = now - parts.heard.get(name, -math.inf)
        parts.heard[name], parts.stale_at = now, now + max(STALE_AFTER_S, STALE_SHARE * period)
        parts.cells |= {**(others or {}), name: cell}
        if not all(each in parts.cells for each in self._inputs):
            return []
        cells, parts.cells = parts.cells, {}
        return [(series, cells)]


def _leaves(
    value: Any, lists: set[str], prefix: str = "", depth: int = 0
) -> Iterator[tuple[str, object]]:
    """Tasmota lists a value for each channel, so a list's items count from 0: `Power.0`.

    Only a column of `lists` keeps its list.
    """
    for key, inner in enumerate(value) if isinstance(value, list) else value:
        name = f"{prefix}{key}"[:MAX_KEY_CHARACTERS]
        is_whole = lists and isinstance(inner, list) and _folded(name) in lists
        if is_whole or not isinstance(inner, tuple | list):
            yield name, inner
        elif depth < MAX_DEPTH:
            yield from _leaves(inner, lists, f"{name}.", depth + 1)
