"""JSON Lines: one object a line."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

from edgefl_models.data.lines import (
    BLOCK_CHARACTERS,
    BadRow,
    DataFile,
    RowBlock,
    check_intact,
    shown,
)
from edgefl_models.data.lists import list_cell
from edgefl_models.data.names import folded

KEY_LINES = 1000
MAX_DEPTH = 8

Pairs = tuple[tuple[str, object], ...]

# Objects stay tuples of pairs, to show repeated keys. Numbers stay as they are written.
_decode = json.JSONDecoder(
    object_pairs_hook=tuple, parse_float=str, parse_int=str, parse_constant=str
).decode
_folded = lru_cache(maxsize=1024)(folded)
_ADVICE = "Write one whole JSON object on each line."
_WORDS = {None: "", True: "true", False: "false"}


def parse_json(text: str) -> object:
    """An object is a tuple of pairs, and a number a text."""
    try:
        return _decode(text)
    except json.JSONDecodeError as error:
        where = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        raise BadRow("not a JSON object", f"this is not JSON ({where}). {_ADVICE}") from None
    except RecursionError:
        raise BadRow("not a JSON object", "this nests too deeply. Flatten the row.") from None


def _pairs(line: str) -> Pairs:
    check_intact(line := line.removeprefix("\ufeff"))  # joined files keep theirs
    if line.lstrip().startswith("["):
        raise BadRow("not a JSON object", f"this is a JSON array, not JSON Lines. {_ADVICE}")
    if not isinstance(value := parse_json(line), tuple):
        raise BadRow("not a JSON object", f"this is not a JSON object. {_ADVICE}")
    return value


def _flattened(pairs: Pairs, prefix: str = "") -> Iterator[tuple[str, object]]:
    """An object comes as itself, and then each of its keys as "object.key"."""
    for key, value in pairs:
        yield prefix + key, value
        if isinstance(value, tuple) and prefix.count(".") < MAX_DEPTH:
            yield from _flattened(value, f"{prefix}{key}.")


def cell_of(key: str, value: object, *, takes_list: bool = False) -> str:
    if takes_list and isinstance(value, list):
        value = list_cell(_with_dicts(value))
    if isinstance(value, str):
        check_intact(value)
        return value.replace("\r\n", "\n")
    if value is None or isinstance(value, bool):
        return _WORDS[value]
    message = f"{shown(key)} holds a list or an object. Name a key that holds one value."
    raise BadRow("nested value", message)


def _with_dicts(value: object, depth: int = MAX_DEPTH) -> object:
    if isinstance(value, list | tuple) and not depth:
        raise BadRow("nested value", "this nests too deeply. Flatten the row.")
    if isinstance(value, tuple):
        return {key: _with_dicts(inner, depth - 1) for key, inner in value}
    return [_with_dicts(item, depth - 1) for item in value] if isinstance(value, list) else value


def json_cells(
    line: str, wanted: Collection[str], spellings: Mapping[str, str], lists: Collection[str] = ()
) -> dict[str, str]:
    """The wanted cells that a line has. `spellings` gives the column of each folded key."""
    row: dict[str, str] = {}
    for key, value in _flattened(_pairs(line)):
        name = key if key in wanted else spellings.get(_folded(key))
        if name in row:
            raise BadRow("repeated key", f"the key {shown(key)} appears twice. Remove one.")
        if name is not None and name in wanted:
            row[name] = cell_of(key, value, takes_list=name in lists)
    return row


class JsonLines:
    """A reader of one JSON Lines file. Its columns are the keys of its first lines."""

    delimiter = ""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self.lists: set[str] = set()
        self.keeps_lists: Collection[str] = ()  # the columns whose lists are read, as their text
        self.objects: set[str] = set()
        self.nested: set[str] = set()  # the keys that stand inside an object
        spellings: dict[str, list[str]] = {}
        lines = {
            number: line for number, line in enumerate(file.head(KEY_LINES), 1) if line.strip()
        }
        for line in lines.values():
            with suppress(BadRow):
                keys: dict[str, list[str]] = {}
                outer = dict(pairs := _pairs(line))
                for key, value in dict(_flattened(pairs)).items():
                    keys.setdefault(_folded(key), []).append(key)
                    if isinstance(value, list | tuple):
                        (self.lists if isinstance(value, list) else self.objects).add(key)
                    if key not in outer:
                        self.nested.add(key)
                spellings.update({key: keys[key] for key in keys if key not in spellings})
        self.names = [name for alike in spellings.values() for name in alike]
        self._unique = {key: alike[0] for key, alike in spellings.items() if len(alike) == 1}
        if lines and not self.names:
            number, line = next(iter(lines.items()))
            try:
                _pairs(line)
            except BadRow as bad:
                raise file.error(number, bad.message) from None

    def batches(self, columns: Sequence[int]) -> Iterator[RowBlock]:
        names = [self.names[column] for column in columns]
        wanted = set(names)
        for first, block in self._file.blocks():
            rows = {}
            for number, line in enumerate(block.split("\n"), first):
                try:
                    if line.strip():
                        rows[number] = json_cells(line, wanted, self._unique, self.keeps_lists)
                except BadRow as bad:
                    self._file.reject(number, bad)
            numbers = list(rows)
            # Short rows of a wide table would make a block of very many empty cells.
            size = BLOCK_CHARACTERS // (len(names) + 1) + 1
            for start in range(0, len(numbers), size):
                part = numbers[start : start + size]
                yield RowBlock(part, [[rows[n].get(name, "") for n in part] for name in names])
