"""Choosing a task, inputs and a target from a file's names and cells."""

import re
from collections.abc import Mapping
from pathlib import Path
from statistics import mean
from typing import Literal, Protocol

import numpy as np
from msgspec.structs import replace

from edgefl_models.data.names import ColumnNames, folded, listed
from edgefl_models.data.reading import first_rows, is_plain_text, kind_of, read_table
from edgefl_models.data.table import TextColumn
from edgefl_models.errors import EdgeflError
from edgefl_models.plugins import Registry
from edgefl_models.settings import DataSettings

WINDOW = 128

_LANGUAGE_MODELS = ("masked-lm", "causal-lm")
_TARGETS = ("label", "target", "class", "category", "intent", "activity", "y", "output", "score")
_TEXTS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("text",),
    ("source",),
)
_RECORDINGS = ("recording", "session", "trial", "run")
# These tell rows apart, and a model that leans on them learns nothing.
_BOOKKEEPING = re.compile(
    r"(.*_)?(id|index|idx|time|timestamp|date|datetime)|time(stamp)?_.*|unnamed.*"
    r"|row|subject|user|device|recording|session|trial"
)


Cells = Literal["text", "number", "path"]


class _Modality(Protocol):
    """What this package needs to know of a modality, which is built on top of it."""

    cells: Cells
    reads_tokens: bool


def named_modality(data: DataSettings) -> _Modality | None:
    modalities: Registry[_Modality] = Registry("edgefl.modalities", "data.modality")
    return modalities[data.modality] if data.modality else None


def input_cells(data: DataSettings, kinds: Mapping[str, str]) -> Cells:
    """What the input columns hold: as the job's modality says, or else as the file suggests."""
    if modality := named_modality(data):
        return modality.cells
    numeric = [kinds.get(name) == "number" for name in data.inputs or ()]
    return "number" if data.window or len(numeric) > 2 or all(numeric) else "text"


class _Columns:
    def __init__(self, path: Path, named: list[str]) -> None:
        self.path = path
        self._named = named
        self.cells = first_rows(path, named)
        self.names = list(self.cells)
        self._header = ColumnNames(path, self.names)
        self.taken = {self.spelled(name) for name in named}

    def read(self, name: str) -> TextColumn:
        return read_table(self.path, text=[name], unread=self._named).text[name]

    def spelled(self, name: str) -> str:
        return self.names[self._header.position(name)]

    def find(self, *names: str) -> tuple[str, ...]:
        """All of these columns as the file spells them, or none."""
        return tuple(map(self.spelled, names)) if all(n in self._header for n in names) else ()

    def free(self) -> list[str]:
        unused = [name for name in self.names if name not in self.taken and self.cells[name]]
        return [name for name in unused if not _BOOKKEEPING.fullmatch(folded(name))]

    def is_numeric(self, name: str) -> bool:
        return kind_of(self.cells[self.spelled(name)]) == "number"

    def is_prose(self, name: str) -> bool:
        cells = self.cells[self.spelled(name)]
        if self.is_numeric(name) or 2 * len(set(cells)) <= len(cells):
            return False
        # Chinese, Japanese and Thai have no spaces between their words.
        words = mean(len(cell.split()) + len(re.findall("[\u0e00-\u9fff]", cell)) for cell in cells)
        return words >= 2 and mean(sum(map(str.isalpha, cell)) / len(cell) for cell in cells) > 0.4

    def cannot_choose(self, key: str) -> EdgeflError:
        return EdgeflError(
            f"{self.path}: cannot tell which of the columns {listed(self.names)} to use as "
            f"the {key}. Set data.{key} in the job."
        )


def _target(columns: _Columns, data: DataSettings) -> str | None:
    free = columns.free()
    by_name = {folded(name): name for name in free}
    if data.task == "regress":
        by_name = {key: name for key, name in by_name.items() if columns.is_numeric(name)}
    # Beside x and other columns, a numeric y is a coordinate.
    if {"x", "y"} < by_name.keys() and columns.is_numeric(by_name["y"]):
        del by_name["y"]
    for key in _TARGETS:
        if key in by_name:
            return by_name[key]
        if (found := columns.find(key)) and not columns.cells[found[0]]:
            raise EdgeflError(
                f'{columns.path}: column "{found[0]}" is empty in the first rows. '
                "Fill it in, or set data.target in the job."
            )
    if len(free) + len(data.inputs or ()) < 2 or not by_name:
        return None
    labels = [name for name in free if not columns.is_numeric(name) and not columns.is_prose(name)]
    if data.task in (None, "classify") and labels:
        return labels[-1]
    short = [name for name in by_name.values() if not columns.is_prose(name)]
    return (short if short and data.task != "seq2seq" else list(by_name.values()))[-1]


def _task(columns: _Columns, target: str) -> str:
    labels = columns.read(target)
    if not columns.is_numeric(target):
        mostly_distinct = 2 * len(labels.values) > len(labels)
        return "seq2seq" if mostly_distinct and columns.is_prose(target) else "classify"
    values = [value for value in labels.values if value]
    if kind_of(values) == "text" or any(re.fullmatch(r"0\d+", value) for value in values):
        return "classify"
    whole = all(re.fullmatch(r"[+-]?\d+([.,]0)?|\D+", value) for value in values)
    named = folded(target) in ("label", "class", "category", "intent")
    limit = max(2, min(1000 if named and whole else 20, len(labels) // 2))
    return "classify" if len(values) <= limit and (whole or named) else "regress"


def _inputs(columns: _Columns, task: str, data: DataSettings) -> tuple[str, ...]:
    free, modality = columns.free(), named_modality(data)
    numeric = tuple(name for name in free if columns.is_numeric(name))
    if modality.cells != "number" if modality else data.window is None:
        for names in _TEXTS:
            if (found := columns.find(*names)) and set(found) <= set(free) - set(numeric):
                return found if task in ("classify", "regress") else found[:1]
        texts = [name for name in free if name not in numeric]
        prose = [name for name in texts if columns.is_prose(name)]
        if task not in ("classify", "regress"):
            return tuple(prose or texts)[:1]
        if prose or not numeric or modality:
            return tuple(prose[:2] or texts[:1])
    return numeric


def _with_encoded_input(columns: _Columns, data: DataSettings) -> DataSettings:
    """Cells that a plugin parses could pass for labels, but they differ from row to row."""
    modality = named_modality(data)
    if data.inputs or not modality or modality.cells == "number" or modality.reads_tokens:
        return data
    if not (texts := [name for name in columns.free() if not columns.is_numeric(name)]):
        raise columns.cannot_choose("inputs")
    columns.taken.add(chosen := max(texts, key=lambda name: len(set(columns.cells[name]))))
    return replace(data, inputs=(chosen,))


def _with_windows(columns: _Columns, data: DataSettings) -> DataSettings:
    """Numbers that come in long recordings are sensor readings."""
    recordings = [found[0] for name in _RECORDINGS if (found := columns.find(name))]
    group = data.group or next(iter(recordings), None)
    if data.window or not group or not all(map(columns.is_numeric, data.inputs or ())):
        return data
    codes = columns.read(group).codes
    runs = 1 + np.count_nonzero(codes[1:] != codes[:-1])
    return replace(data, window=WINDOW, group=group) if len(codes) >= 2 * WINDOW * runs else data


def _question_answering(columns: _Columns, data: DataSettings) -> DataSettings:
    inputs = data.inputs or columns.find("question", "context")
    target = data.target or next(iter(columns.find("answer")), None)
    if not inputs or not target:
        raise columns.cannot_choose("target" if inputs else "inputs")
    return replace(data, task="span-qa", inputs=inputs, target=target)


def named_columns(data: DataSettings) -> list[str]:
    return [name for name in (*(data.inputs or ()), data.target, data.group) if name]


def guess_data(path: Path | str, data: DataSettings) -> DataSettings:
    """Fills in what is None. With the inputs it also chooses a window, for sensor readings."""
    path = Path(path)
    named = named_columns(data)
    if is_plain_text(path, named):
        if data.task not in (None, *_LANGUAGE_MODELS):
            raise EdgeflError(
                f'{path} is plain text, but the task "{data.task}" needs columns. '
                "Give a CSV or JSON Lines file, or choose causal-lm or masked-lm."
            )
        return replace(data, task=data.task or "causal-lm", inputs=data.inputs or ("text",))
    columns = _Columns(path, named)
    if not any(columns.cells.values()):
        read_table(path, text=named)
        raise EdgeflError(f"{path} has a header but no rows. Add some.")
    data = _with_encoded_input(columns, data)
    answers = columns.find("question", "context", "answer")
    if data.task == "span-qa" or (not data.task and answers and columns.taken <= set(answers)):
        return _question_answering(columns, data)
    target = data.target
    if data.task not in _LANGUAGE_MODELS:
        target = target or _target(columns, data)
        if target is None and (data.task or all(map(columns.is_numeric, columns.names))):
            raise columns.cannot_choose("target")
    if target:
        columns.taken.add(columns.spelled(target))
    task = data.task or ("classify" if data.labels else None)
    task = task or (_task(columns, target) if target else "causal-lm")
    inputs = data.inputs or _inputs(columns, task, data)
    if not inputs:
        raise columns.cannot_choose("inputs")
    guessed = replace(data, task=task, inputs=inputs, target=target)
    return guessed if data.inputs or data.modality else _with_windows(columns, guessed)
