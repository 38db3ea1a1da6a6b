"""Turns texts into padded batches with a kit's tokenizer."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

from edgefl_models.blueprint import TOKENIZER_FILE, Blueprint
from edgefl_models.errors import EdgeflError
from edgefl_models.examples import Batch

# Text past this many characters for each token that fits is cut before it is tokenized.
CHARACTERS_PER_TOKEN = 64


class TextEncoder:
    def __init__(self, folder: Path, blueprint: Blueprint) -> None:
        path = folder / TOKENIZER_FILE
        try:
            self.tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise EdgeflError(f"{path} is damaged ({error}). Export the model again.") from error
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.max_tokens, self.vocabulary = blueprint.max_tokens, blueprint.tokens

    def pieces(self, text: str) -> Encoding:
        """All of a text, without special tokens."""
        return self.tokenizer.encode(text, add_special_tokens=False)

    def ids(self, text: str, most: int) -> list[int]:
        return self.pieces(text[: most * CHARACTERS_PER_TOKEN]).ids[:most]

    def room(self, *, pair: bool) -> int:
        """The tokens that fit beside the special ones."""
        return max(0, self.max_tokens - self.tokenizer.num_special_tokens_to_add(pair))

    def encode(self, text: str, pair: str | None = None) -> Encoding:
        """An encoder's input. Of a pair that does not fit, the longer text is cut first."""
        limit, room = self.max_tokens * CHARACTERS_PER_TOKEN, self.room(pair=pair is not None)
        first = self.pieces(text[:limit])
        second = None if pair is None else self.pieces(pair[:limit])
        if second is not None:
            second = _cut(second, max(room // 2, room - len(first)))
            room -= len(second)
        return self.tokenizer.post_process(_cut(first, room), second)

    def batch(self, *columns: Sequence[str]) -> Batch:
        encodings = [self.encode(*texts) for texts in zip(*columns, strict=True)]
        batch = self.pad([encoding.ids for encoding in encodings])
        if len(columns) == 2:
            batch["segments"] = padded([encoding.type_ids for encoding in encodings], 0)
        return batch

    def pad(self, rows: Sequence[Sequence[int]]) -> Batch:
        ids = padded(rows, self.vocabulary.pad)
        lengths = np.array([max(1, len(row)) for row in rows])
        return {"ids": ids, "mask": np.arange(ids.shape[1]) < lengths[:, None]}

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids)


def padded(rows: Sequence[Sequence[int]], filler: int) -> NDArray[np.int64]:
    block = np.full((len(rows), max(1, *map(len, rows))), filler, np.int64)
    for place, row in enumerate(rows):
        block[place, : len(row)] = row
    return block


def _cut(encoding: Encoding, most: int) -> Encoding:
    if most == 0:
        return Encoding()
    # The library keeps what is cut off, and would join each piece with each piece of the other
    # text. A second cut replaces those pieces with one.
    encoding.truncate(most + 1)
    encoding.truncate(most)
    return encoding
