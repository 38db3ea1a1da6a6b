"""Puts questions to several devices at once, and trusts nothing in their responses."""

import math
from collections.abc import Callable, Mapping, Sequence

from edgefl.methods.pooled_experts.records import Borrow, Pool, Question, Response, pack
from edgefl.transport.calls.caller import Failure
from edgefl.wire.errors import Dropped
from edgefl.wire.keys import unpack
from edgefl.wire.tensors import Matrix, decode_matrix
from edgefl_models.training.adam_state import state_shapes
from edgefl_models.weights import Shapes, Weights

# Makes a call to each device named, and returns when all have ended.
Exchange = Callable[[Mapping[str, bytes]], Mapping[str, bytes | Failure]]
Shape = tuple[int, int]


class Unanswered(Exception):
    """The error that some peers gave no usable response. `reasons` has an entry for each."""

    def __init__(self, reasons: dict[str, str]) -> None:
        super().__init__("; ".join(f"{name}: {reasons[name]}" for name in sorted(reasons)))
        self.reasons = reasons

    @property
    def silent(self) -> set[str]:
        return {name for name, reason in self.reasons.items() if reason == Failure.SILENT.value}


def ask(
    exchange: Exchange,
    questions: Mapping[str, Question],
    shapes: Mapping[str, Sequence[Shape]] | None = None,
) -> dict[str, list[Matrix]]:
    """`shapes` are those of the matrices that each device must answer with."""
    answers, reasons = {}, {}
    for name, outcome in exchange({n: pack(each) for n, each in questions.items()}).items():
        try:
            answers[name] = _matrices(outcome, shapes[name] if shapes else ())
        except Dropped as why:
            reasons[name] = str(why)
    if reasons:
        raise Unanswered(reasons)
    return answers


def _matrices(outcome: bytes | Failure, shapes: Sequence[Shape]) -> list[Matrix]:
    if isinstance(outcome, Failure):
        raise Dropped("stale", outcome.value)
    response = unpack(outcome, Response)
    if response.refusal:
        raise Dropped("refused", "".join(filter(str.isprintable, response.refusal)))
    if len(response.matrices) != len(shapes):
        raise Dropped("misshapen", "its response has too many or too few matrices")
    return [decode_matrix(m, *shape) for m, shape in zip(response.matrices, shapes, strict=True)]


def borrow_backbone(
    exchange: Exchange, pool: Pool, shapes: Shapes, own_turns: int
) -> tuple[Weights, int] | None:
    """The one that has been through the most turns, and their number, if that beats one's own."""
    shapes = state_shapes(shapes)
    flat = [(1, math.prod(shape)) for shape in shapes.values()]
    for turns, name in sorted(((pool.peers[n].turns, n) for n in pool.present), reverse=True):
        if turns <= own_turns:
            break
        try:
            matrices = ask(exchange, {name: Borrow()}, {name: flat})[name]
        except Unanswered:
            continue
        return {key: m.reshape(shapes[key]) for key, m in zip(shapes, matrices, strict=True)}, turns
    return None
