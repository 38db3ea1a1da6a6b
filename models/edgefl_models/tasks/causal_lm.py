"""Predicting a text's next token. A file's rows are read as the lines of one text."""

from array import array
from collections.abc import Iterable, Iterator

import numpy as np

from edgefl_models.data import Table
from edgefl_models.examples import NO_TARGET, Batch, Examples, Indexes
from edgefl_models.graphs import Engine
from edgefl_models.modalities.text.encoding import CHARACTERS_PER_TOKEN, padded
from edgefl_models.scores import Score
from edgefl_models.spec import GRAPH_FILE
from edgefl_models.tasks.base import Answer, Task
from edgefl_models.tasks.generation import empty_past, generate
from edgefl_models.tasks.logits import LOGITS_AT_ONCE, cross_entropy, language_score

LINES_AT_ONCE = 256
MAX_NEW_TOKENS = 32


class CausalLanguage(Task):
    """Causal language modelling, scored by its loss."""

    role = "decoder"
    running_text = True
    head = "edgefl_models.tasks.heads.language:CausalLM"

    def texts(self, sample: Table) -> list[str]:
        return list(self._passages(sample))

    def examples(self, table: Table) -> Examples:
        stream, size = array("i"), self.spec.max_tokens
        if table.filled(self.spec.inputs).any():
            for passage in self._passages(table):
                stream.extend(self.encoder.all_ids(passage))

        def take(indexes: Indexes, random: np.random.Generator | None) -> Batch:
            starts = indexes * size
            if random is not None:
                starts = random.integers(max(1, len(stream) - size), size=len(indexes))
            blocks = [stream[start : start + size + 1] for start in starts.tolist()]
            target = padded([block[1:] for block in blocks], NO_TARGET)
            return {**self.encoder.pad([block[:-1] for block in blocks]), "target": target}

        return Examples(len(range(0, len(stream) - 1, size)), take)

    def predict(self, engine: Engine, table: Table) -> Iterator[Answer]:
        limit = min(MAX_NEW_TOKENS, self.spec.max_tokens // 2)
        room = self.spec.max_tokens - limit
        for text in table.text[self.spec.inputs[0]]:
            prompt = self.encoder.pieces(text[-room * CHARACTERS_PER_TOKEN :] or "\n").ids[-room:]
            inputs = {"ids": padded([prompt], self.spec.tokens.pad)}
            (ids,) = generate(engine, GRAPH_FILE, inputs, limit=limit, end=self.spec.tokens.end)
            yield {"prediction": self.encoder.decode(ids)}

    def score(self, engine: Engine, batches: Iterable[Batch]) -> Score:
        step = max(1, LOGITS_AT_ONCE // (self.spec.max_tokens * self.spec.tokens.size))
        loss, tokens = 0.0, 0
        for batch in batches:
            for first in range(0, len(batch["ids"]), step):
                ids, target = (batch[name][first : first + step] for name in ("ids", "target"))
                logits = engine.run(GRAPH_FILE, {"ids": ids, **empty_past(engine, len(ids))})[0]
                real = target != NO_TARGET
                loss += cross_entropy(logits[real], target[real])
                tokens += int(real.sum())
        return language_score(loss / tokens)

    def _passages(self, table: Table) -> Iterator[str]:
        lines = table.text[self.spec.inputs[0]]
        for first in range(0, table.rows, LINES_AT_ONCE):
            yield "\n".join(lines[first : first + LINES_AT_ONCE]) + "\n"
