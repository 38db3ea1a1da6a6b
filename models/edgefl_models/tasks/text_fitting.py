"""Fits a job's length limit to the sample's texts, and refuses texts that its tokenizer loses."""

import json
import logging
import math
import unicodedata
from collections import Counter

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from tokenizers import Tokenizer

from edgefl_models.architectures.pretrained.layout import read_layout
from edgefl_models.data import Table
from edgefl_models.data.lists import words_of
from edgefl_models.errors import EdgeflError
from edgefl_models.modalities.text.encoding import CHARACTERS_PER_TOKEN, TextEncoder
from edgefl_models.spec import ModelSpec
from edgefl_models.tasks.base import Task
from edgefl_models.tasks.chat import Chat
from edgefl_models.tasks.tag import Tag

log = logging.getLogger(__name__)

ROWS = 2000  # of the sample, drawn at random
LONGEST = 512  # attention's cost grows with the square, so a longer limit must be asked for
STEP = 32
UNKNOWN_SHARE = 0.2  # of a column's tokens
UNWRITABLE_SHARE = 0.05  # of the texts to write
CUT_SHARE = 0.1  # of the rows; a limit that the job sets is meant to cut a few

Texts = dict[str, list[str]]  # by column


def fit_to_texts(task: Task, sample: Table | None, *, limit_given: bool) -> ModelSpec:
    """Runs once the package has its tokenizer. The task's default limit is only ever raised."""
    spec = task.spec
    if sample is None or not sample.rows or not task.modality.reads_tokens:
        return spec
    rows = np.random.default_rng(0).permutation(sample.rows)[:ROWS].tolist()
    characters = max(LONGEST, spec.max_tokens) * CHARACTERS_PER_TOKEN
    read, written = (
        {name: [text[:characters] for text in texts] for name, texts in columns.items()}
        for columns in _texts(task, sample, rows)
    )
    if spec.model.pretrained:  # a vocabulary from scratch has every byte
        for columns in (read, written):
            for name, texts in columns.items():
                _check_known(task, name, texts, written=columns is written)
    if task.running_text or spec.task in ("span-qa", "tag"):  # which cut nothing off
        return spec

    if isinstance(task, Chat):
        lengths = np.array([0, *map(task.length, task.conversations(sample, rows))])
    else:
        lengths = _lengths(task, read, written)
    limit, longest = spec.max_tokens, int(lengths.max())
    assert task.modality.folder is not None
    most = (spec.model.pretrained and read_layout(task.modality.folder).max_tokens) or math.inf
    if not limit_given and longest > limit:
        limit = int(min(STEP * math.ceil(longest / STEP), LONGEST, most))
        log.info("data.max_tokens is %d, for texts of up to %d tokens.", limit, longest)
    cut = int((lengths > limit).sum())
    if cut > limit_given * CUT_SHARE * len(rows):
        log.warning(
            "Warning: %d of %d rows are cut at %d tokens; the longest has %d. %s",
            *(cut, len(rows), limit, longest),
            "Raise data.max_tokens." if limit < most else "The model reads no more.",
        )
    return replace(spec, data=replace(spec.data, max_tokens=limit))


def _texts(task: Task, sample: Table, rows: list[int]) -> tuple[Texts, Texts]:
    """Those that the model reads, and those that it must write."""
    first = task.spec.inputs[0]
    if isinstance(task, Chat):
        turns = [each.turns for each in task.conversations(sample, rows)]
        asked, said = ([text for each in turns for text in each[side::2]] for side in (0, 1))
        return {first: asked}, {task.spec.data.target or first: said}
    inputs = {name: [sample.text[name][row] for row in rows] for name in task.spec.inputs}
    if isinstance(task, Tag):
        return {first: [" ".join(words_of(cell)) for cell in inputs[first]]}, {}
    if task.role == "encoder-decoder":
        return inputs, {task.target: [sample.text[task.target][row] for row in rows]}
    return ({}, inputs) if task.role == "decoder" else (inputs, {})


def _lengths(task: Task, read: Texts, written: Texts) -> NDArray[np.int64]:
    encoder = task.encoder
    counts = [[len(encoder.pieces(t)) for t in texts] for texts in (read | written).values()]
    inputs = len(task.spec.inputs)
    lengths = np.sum(counts[:inputs], axis=0) + task.spec.max_tokens - encoder.room(inputs)
    if counts[inputs:]:
        lengths = np.maximum(lengths, np.array(counts[inputs]) + 1)  # with its end token
    return lengths


def _check_known(task: Task, name: str, texts: list[str], *, written: bool) -> None:
    """A model reads past a few unknown tokens, but it can never write what they stand for."""
    encoder, model = task.encoder, task.spec.model.name
    unknown_id = _unknown_id(encoder.tokenizer)
    encodings = [encoder.pieces(text).ids for text in texts]
    counts = Counter(token for ids in encodings for token in ids)
    unknown = 0 if unknown_id is None else counts[unknown_id]
    # Spaces do not count: a tokenizer may have one for the space before each unknown word.
    tokens = sum(count for token, count in counts.items() if _spelled(encoder, [token]).strip())
    if unknown > UNKNOWN_SHARE * tokens:
        raise EdgeflError(
            f'{model} cannot read column "{name}": {unknown / tokens:.0%} of its tokens are '
            'unknown. Set model.name to a model for this language, or to "transformer".'
        )
    if not written:
        return
    back = (_spelled(encoder, [token for token in ids if token != unknown_id]) for ids in encodings)
    marker = "" if unknown_id is None else _spelled(encoder, [unknown_id])
    lost = list(map(_lost, (text.replace(marker, "") for text in texts), back))
    if (harmed := sum(map(bool, lost))) > UNWRITABLE_SHARE * len(texts):
        commonest = Counter(character for each in lost for character in each).most_common(12)
        raise EdgeflError(
            f'{model} cannot write {harmed} of {len(texts)} texts in column "{name}": it has no '
            f"token for {' '.join(repr(character) for character, _ in commonest)}. Replace them, "
            'or set model.name to another model, such as "transformer".'
        )


def _unknown_id(tokenizer: Tokenizer) -> int | None:
    model = json.loads(tokenizer.to_str())["model"]
    token = model.get("unk_token")
    return model.get("unk_id") if token is None else tokenizer.token_to_id(token)


def _spelled(encoder: TextEncoder, ids: list[int]) -> str:
    return encoder.tokenizer.decode(ids, skip_special_tokens=False)


def _lost(text: str, back: str) -> list[str]:
    """The characters that do not come back from a text's tokens, apart from spacing and case."""
    given, kept = (Counter(unicodedata.normalize("NFKC", each).casefold()) for each in (text, back))
    return [each for each in given - kept if each.isprintable() and not each.isspace()]
