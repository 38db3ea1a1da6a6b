"""Choosing the task and the columns where cells hold lists: tag, multi-label and chat."""

from itertools import islice

from msgspec.structs import replace

from edgefl_models.data.lists import parse_list, words_of
from edgefl_models.data.reading import SAMPLE_ROWS
from edgefl_models.data.survey import Survey
from edgefl_models.errors import EdgeflError
from edgefl_models.settings import DataSettings

LIST_TASKS = ("tag", "multi-label", "chat")
MESSAGES = ("messages", "conversations", "conversation")

_PROMPTS = ("prompt", "instruction", "question", "input", "source", "text")
_RESPONSES = ("response", "completion", "output", "answer", "target")
_WORDS = ("tokens", "words", "text", "sentence", "utterance")
_TAGS = ("tags", "ner_tags", "slots", "labels", "label")
_LABELS = ("labels", "label", "tags", "categories", "classes", "target")


def list_columns(data: DataSettings) -> tuple[str, ...]:
    """Those of a job's columns that may hold lists."""
    inputs, targets = data.inputs or (), (data.target,) if data.target else ()
    by_task = {
        "tag": (*inputs, *targets),
        "multi-label": targets,
        "chat": () if targets else inputs,
    }
    return by_task.get(str(data.task), ())


def with_list_task(columns: Survey, data: DataSettings) -> DataSettings:
    """The job as it is, unless it names such a task or the file suggests one.

    It leaves the inputs of multi-label open, as they are chosen like those of classify.
    """
    if data.task in (None, *LIST_TASKS):
        columns.admit_lists([*MESSAGES, *_WORDS, *_TAGS, *_LABELS])
        data = _chat(columns, data) or _tag(columns, data) or _multi_label(columns, data) or data
    columns.keep_lists(list_columns(data))
    return data


def _first(columns: Survey, given: str | None, names: tuple[str, ...]) -> str | None:
    found = (name for each in names for name in columns.find(each) if name not in columns.taken)
    return given or next(found, None)


def _input(columns: Survey, data: DataSettings, names: tuple[str, ...]) -> str | None:
    return _first(columns, next(iter(data.inputs or ()), None), names)


def _lists_in(columns: Survey, name: str | None) -> list[list[object]]:
    """Of the first rows. None of them, unless most cells are lists."""
    cells = columns.cells[columns.spelled(name)] if name else []
    lists = [items for cell in cells if (items := parse_list(cell)) is not None]
    return lists if 2 * len(lists) > len(cells) else []


def _chat(columns: Survey, data: DataSettings) -> DataSettings | None:
    if data.task not in (None, "chat"):
        return None
    messages = None if data.target else _input(columns, data, MESSAGES)
    if any(isinstance(item, dict) for items in _lists_in(columns, messages) for item in items):
        return replace(data, task="chat", inputs=data.inputs or (str(messages),))
    if not data.task:
        return None
    prompt, response = _input(columns, data, _PROMPTS), _first(columns, data.target, _RESPONSES)
    if not (prompt and response):
        raise columns.cannot_choose("target" if prompt else "inputs")
    return replace(data, inputs=data.inputs or (prompt,), target=response)


def _tag(columns: Survey, data: DataSettings) -> DataSettings | None:
    words, tags = _input(columns, data, _WORDS), _first(columns, data.target, _TAGS)
    if data.task != "tag" and (data.task or not words or not tags):
        return None
    if not (words and tags):
        raise columns.cannot_choose("target" if words else "inputs")
    found = replace(data, task="tag", inputs=data.inputs or (words,), target=tags)
    if not (data.task or _lists_in(columns, tags)):
        return None
    pairs = zip(*(columns.read(name) for name in (words, tags)), strict=True)
    lengths = [tuple(map(len, map(words_of, pair))) for pair in islice(pairs, SAMPLE_ROWS)]
    if data.task and all(count <= 1 for count, _ in lengths):
        raise EdgeflError(
            f'{columns.path} has one word a row in "{words}". Give each row a whole sentence, '
            "as a list of its words and a list of their tags."
        )
    is_aligned = 2 * sum(count == other > 1 for count, other in lengths) > len(lengths)
    return found if data.task or is_aligned else None


def _multi_label(columns: Survey, data: DataSettings) -> DataSettings | None:
    target = _first(columns, data.target, _LABELS)
    if data.task and target:
        return replace(data, target=target)
    # Beside a column of single labels, one of tags is more likely a note.
    rivals = () if data.target else ("label", "target", "class", "category", "intent")
    if not _lists_in(columns, target) or any(set(columns.find(n)) - {target} for n in rivals):
        return None
    if any(label.startswith("[") for label in data.labels or ()):  # each combination is a class
        return None
    return replace(data, task="multi-label", target=target)
