"""Filling in hidden tokens. A row longer than the model takes makes several examples."""

from array import array
from collections.abc import Iterable, Iterator

import numpy as np

from edgefl_models.data import Table
from edgefl_models.examples import NO_TARGET, Batch, Examples, Indexes
from edgefl_models.graphs import Engine
from edgefl_models.modalities.text.encoding import padded
from edgefl_models.scores import Score
from edgefl_models.spec import GRAPH_FILE
from edgefl_models.tasks.base import Answer, Task
from edgefl_models.tasks.logits import cross_entropy, language_score

BLANK = "[MASK]"
# BERT's recipe: of the hidden tokens, some are shown as they are and some as a random token.
HIDDEN_SHARE = 0.15
UNCHANGED_SHARE = RANDOM_SHARE = 0.1


class MaskedLanguage(Task):
    """Masked language modelling, scored by its loss."""

    role = "masked-encoder"
    head = "edgefl_models.tasks.heads.language:MaskedLM"
    scoring_batch = 8
    running_text = True

    @property
    def mask(self) -> int:
        assert self.spec.tokens.mask is not None
        return self.spec.tokens.mask

    def examples(self, table: Table) -> Examples:
        stream, edges, room = array("i"), array("q"), self.encoder.room(1)
        for line in filter(str.strip, table.text[self.spec.inputs[0]]):
            first = len(stream)
            stream.extend(self.encoder.all_ids(line))
            edges.extend(range(first, len(stream), room))
        edges.append(len(stream))

        def take(indexes: Indexes, random: np.random.Generator | None) -> Batch:
            rows = [
                self._hide(stream[edges[index] : edges[index + 1]].tolist(), index, random)
                for index in indexes.tolist()
            ]
            shown, targets = zip(*rows, strict=True)
            return {**self.encoder.pad(shown), "target": padded(targets, NO_TARGET)}

        return Examples(len(edges) - 1, take)

    def predict(self, engine: Engine, table: Table) -> Iterator[Answer]:
        for text in table.text[self.spec.inputs[0]]:
            first, *others = text.split(BLANK)
            ids, blanks = [], []
            for part in [first, *others]:
                ids += [*self.encoder.pieces(part.rstrip()).ids, self.mask]
                blanks.append(len(ids) - 1)
            del ids[-1], blanks[-1]
            words = [self._fill(engine, ids, blank) for blank in blanks]
            whole = first + "".join(word + part for word, part in zip(words, others, strict=True))
            yield {"prediction": whole, "filled": words}

    def score(self, engine: Engine, batches: Iterable[Batch]) -> Score:
        loss, right, tokens = 0.0, 0, 0
        for batch in batches:
            positions = np.flatnonzero(batch["target"] != NO_TARGET)
            target = batch["target"].ravel()[positions]
            logits = engine.run(GRAPH_FILE, {**batch, "positions": positions})[0]
            loss += cross_entropy(logits, target)
            right += int((logits.argmax(-1) == target).sum())
            tokens += len(target)
        return language_score(loss / tokens, accuracy=right / tokens)

    def _hide(
        self, ids: list[int], index: int, training: np.random.Generator | None
    ) -> tuple[list[int], list[int]]:
        """The ids to show and their targets. Scoring always hides the same tokens, and in full."""
        random = training or np.random.default_rng(index)
        shown, _, first = self.encoder.frame(ids)
        targets = [NO_TARGET] * len(shown)
        hidden = random.permutation(len(ids))[: max(1, round(HIDDEN_SHARE * len(ids)))] + first
        for place in hidden.tolist():
            targets[place] = shown[place]
            draw = random.random() if training else 1.0
            if draw < RANDOM_SHARE:
                shown[place] = int(random.integers(self.spec.tokens.size))
            elif draw >= RANDOM_SHARE + UNCHANGED_SHARE:
                shown[place] = self.mask
        return shown, targets

    def _fill(self, engine: Engine, ids: list[int], blank: int) -> str:
        room = self.encoder.room(1)
        start = max(0, min(blank - room // 2, len(ids) - room))
        shown, _, first = self.encoder.frame(ids[start : start + room])
        inputs = {**self.encoder.pad([shown]), "positions": np.array([first + blank - start])}
        return self.encoder.decode([int(engine.run(GRAPH_FILE, inputs)[0].argmax())]).strip()
