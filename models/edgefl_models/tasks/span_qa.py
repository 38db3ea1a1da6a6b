"""Finding a question's answer in a context. A long context is read in overlapping stretches."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from edgefl_models.data import Columns, Table
from edgefl_models.examples import Batch, Examples, Indexes
from edgefl_models.graphs import Engine
from edgefl_models.modalities.text.encoding import Framed
from edgefl_models.scores import Score
from edgefl_models.spec import GRAPH_FILE, ModelSpec
from edgefl_models.tasks.base import EMPTY_CELL, Answer, Task
from edgefl_models.tasks.logits import log_softmax

START_COLUMN = "answer_start"
LONGEST_ANSWER = 30  # tokens
NO_ANSWER = "no-answer"  # the feature of a job in which an empty answer means that there is none
NO_ANSWER_SHARE = 0.05  # of the sample's questions; fewer empty answers are taken for gaps


class SpanAnswers(Task):
    """Extractive question answering, scored by F1.

    To say that a stretch has no answer, the model marks the token that closes it.
    """

    role = "encoder"
    head = "edgefl_models.tasks.heads.span:SpanFinder"
    default_inputs = ("question", "context")
    default_target = "answer"
    default_max_tokens = 256

    def input_columns(self) -> Columns:
        """The question, then the context."""
        first, second = self.spec.inputs
        swapped = "context" in first.casefold() or "question" in second.casefold()
        return Columns(text=(second, first) if swapped else (first, second))

    def columns(self) -> Columns:
        return Columns((*self.input_columns().text, self.target), (START_COLUMN,), (START_COLUMN,))

    @property
    def may_abstain(self) -> bool:
        return NO_ANSWER in self.spec.features

    def resolve_values(self, sample: Table | None) -> ModelSpec:
        spec = super().resolve_values(sample)
        return spec if sample is None else self._noting_no_answer(spec, sample)

    def resolve_without_sample(self, validation: Table) -> ModelSpec:
        return self._noting_no_answer(self.resolve_values(None), validation)

    def _noting_no_answer(self, spec: ModelSpec, sample: Table) -> ModelSpec:
        asked, answered = (
            sample.filled(c.text).sum() for c in (self.input_columns(), self.columns())
        )
        if 0 < answered <= (1 - NO_ANSWER_SHARE) * asked:
            return replace(spec, features={**spec.features, NO_ANSWER: True})
        return spec

    def examples(self, table: Table) -> Examples:
        questions, contexts, answers = (table.text[name] for name in self.columns().text)
        hints = np.nan_to_num(table.numbers.get(START_COLUMN, np.zeros(table.rows)))
        needed = self.input_columns() if self.may_abstain else self.columns()
        whole = np.flatnonzero(table.filled(needed.text)).tolist()
        located = ((row, _locate(answers[row], contexts[row], int(hints[row]))) for row in whole)
        kept = [(row, begin) for row, begin in located if begin >= 0]

        def take(indexes: Indexes, random: np.random.Generator | None) -> Batch:
            chosen = [kept[index] for index in indexes]
            rows = [(questions[row], contexts[row], answers[row], begin) for row, begin in chosen]
            if random is None:
                return {"texts": np.array([row[:3] for row in rows], object)}
            framed, spans = zip(*(self._around_answer(*row, random) for row in rows), strict=True)
            batch = self.encoder.pad_pairs(framed)
            firsts = np.array([[each.last_text_at] for each in framed])
            in_context = batch["mask"] & (np.arange(batch["ids"].shape[1]) >= firsts)
            return {**batch, "in_context": in_context, "target": np.array(spans) + firsts}

        skipped = {
            EMPTY_CELL: table.rows - len(whole),
            "answer not in its context": len(whole) - len(kept),
        }
        return Examples(len(kept), take, skipped)

    def predict(self, engine: Engine, table: Table) -> Iterator[Answer]:
        questions, contexts = (table.text[name] for name in self.input_columns().text)
        for question, context in zip(questions, contexts, strict=True):
            answer, confidence = self._answer(engine, question, context)
            yield {"prediction": answer, **({"confidence": confidence} if self.may_abstain else {})}

    def score(self, engine: Engine, batches: Iterable[Batch]) -> Score:
        pairs = [
            (_words(self._answer(engine, question, context)[0]), _words(answer))
            for batch in batches
            for question, context, answer in batch["texts"]
        ]
        exact = sum(given == true for given, true in pairs) / len(pairs)
        f1 = sum(_overlap(given, true) for given, true in pairs) / len(pairs)
        return Score("f1", f1, True, {"exact_match": exact})

    def _question(self, text: str) -> tuple[list[int], int]:
        """Its ids, and the room that they leave for the context."""
        room = self.encoder.room(2)
        ids = self.encoder.ids(text, room // 2)
        return ids, max(1, room - len(ids) - len(self._closing))

    @cached_property
    def _closing(self) -> list[int]:
        """A token to end each stretch, where one is needed and the tokenizer adds none."""
        closed = self.encoder.frame([-1], [-1]).ids[-1] != -1
        return [self.spec.tokens.pad] if self.may_abstain and not closed else []

    def _frame(self, asked: list[int], stretch: list[int]) -> Framed:
        return self.encoder.frame(asked, stretch + self._closing)

    def _around_answer(
        self, question: str, context: str, answer: str, begin: int, random: np.random.Generator
    ) -> tuple[Framed, tuple[int, int]]:
        """A random stretch, and the answer's first and last token in it.

        The stretch always holds the answer, unless the model is to learn that some hold none.
        """
        (asked, room), pieces = self._question(question), self.encoder.pieces(context)
        offsets = pieces.offsets or [(0, 0)]
        first = min(bisect_right([end for _, end in offsets], begin), len(offsets) - 1)
        last = bisect_left([start for start, _ in offsets], begin + len(answer)) - 1
        last = min(max(first, last), first + room - 1)
        start = int(
            random.integers(max(0, last - room + 1), min(first, max(0, len(offsets) - room)) + 1)
        )
        if self.may_abstain and (not answer.strip() or random.random() < 0.5):
            start = int(random.integers(max(0, len(offsets) - room) + 1))
        framed = self._frame(asked, pieces.ids[start : start + room] or [self.spec.tokens.pad])
        if answer.strip() and start <= first and last < start + room:
            return framed, (first - start, last - start)
        closing = len(framed.ids) - 1 - framed.last_text_at
        return framed, (closing, closing)

    def _answer(self, engine: Engine, question: str, context: str) -> tuple[str, float]:
        """The answer, and the chance that the model gives it."""
        (asked, room), pieces = self._question(question), self.encoder.pieces(context)
        ids, offsets = pieces.ids, pieces.offsets
        best, answer, final = -np.inf, "", max(0, len(ids) - room)
        chance = chance_of_none = 1.0
        for start in [*range(0, final, max(1, room // 2)), final] if ids else []:
            stretch = ids[start : start + room]
            framed = self._frame(asked, stretch)
            outputs = engine.run(GRAPH_FILE, self.encoder.pad_pairs([framed]))
            starts, ends = (each[0, framed.last_text_at :] for each in outputs)
            none = 0.0
            if self.may_abstain:
                starts, ends = log_softmax(starts), log_softmax(ends)
                none = starts[-1] + ends[-1]
                chance_of_none = min(chance_of_none, float(np.exp(none)))
            starts, ends = starts[: len(stretch)], ends[: len(stretch)]
            ends = np.pad(ends, (0, LONGEST_ANSWER - 1), constant_values=-np.inf)
            spans = starts[:, None] + np.lib.stride_tricks.sliding_window_view(ends, LONGEST_ANSWER)
            if spans.max() - none > best:
                first, extra = divmod(int(spans.argmax()), LONGEST_ANSWER)
                begin, end = offsets[start + first][0], offsets[start + first + extra][1]
                best, answer = spans.max() - none, context[begin:end].strip()
                chance = float(np.exp(min(spans.max(), 0)))
        return ("", chance_of_none) if self.may_abstain and best < 0 else (answer, chance)


def _locate(answer: str, context: str, hint: int) -> int:
    """Where the answer begins: the place nearest to the hint, or -1."""
    answer = answer if answer.strip() else ""
    hint = min(max(hint, 0), len(context))
    found = (context.find(answer, hint), context.rfind(answer, 0, hint + len(answer)))
    return min((at for at in found if at >= 0), key=lambda at: abs(at - hint), default=-1)


def _words(text: str) -> list[str]:
    """As SQuAD compares answers: without case, punctuation or English articles."""
    words = re.sub(r"[^\w\s]", "", text.lower()).split()
    return [word for word in words if word not in ("a", "an", "the")]


def _overlap(given: list[str], true: list[str]) -> float:
    shared = (Counter(given) & Counter(true)).total()
    return 2 * shared / (len(given) + len(true)) if given or true else 1.0
