"""A device's answers to the others: its experts' work, and with consent their weights."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

from edgefl.job import Job
from edgefl.methods.pooled_experts.model.layout import MATRICES, BackbonePackage, Expert
from edgefl.methods.pooled_experts.records import (
    Apply,
    Backward,
    Begin,
    Borrow,
    Collect,
    Forward,
    Question,
    Response,
    pack,
    read_question,
)
from edgefl.methods.pooled_experts.settings import PooledSettings
from edgefl.wire.errors import Dropped
from edgefl.wire.tensors import Bits, NotFinite, decode_matrix, encode_matrix, encoded_bytes
from edgefl_models.training.adam_state import state_shapes
from edgefl_models.weights import Weights

if TYPE_CHECKING:
    from edgefl.methods.pooled_experts.model.share import LocalExperts

NO_CONSENT = "its owner does not share its model"


class WeightStore(Protocol):
    """A device's checkpoint. It gives weights with Adam's state, or else the first weights."""

    def backbone(self) -> Weights: ...
    def expert(self, expert: Expert) -> Weights: ...
    def save_experts(self, experts: Iterable[tuple[Expert, Weights]]) -> None: ...


def wire_bits(job: Job, caller: str, host: str) -> Bits:
    """What stays on one device is never rounded."""
    return (
        32 if caller == host else PooledSettings.of(job).bits or (32 if job.train.bits == 32 else 8)
    )


def max_call_bytes(package: BackbonePackage) -> int:
    weights = 4 * max(3 * package.trainable_parameters, package.expert_parameters)
    return max(weights, encoded_bytes(package.max_rows, package.spec.model.width, 32)) + 2**20


class Host:
    """A host of experts, for any thread, one turn at a time. `experts` are those placed on it."""

    def __init__(
        self,
        job: Job,
        package: BackbonePackage,
        name: str,
        store: WeightStore,
        shares: bool,
        lends: bool = True,
    ) -> None:
        self.experts: frozenset[Expert] = frozenset()
        self.share: LocalExperts | None = None
        self._job, self._package, self._name, self._store = job, package, name, store
        self._shares, self._lends = shares, lends
        self._round, self._turn, self._unsaved = 0, "", False
        self._lock = threading.RLock()

    def serve(self, caller: str, request: bytes) -> bytes:
        with self._lock:
            try:
                return pack(Response(self._answer(caller, read_question(request))))
            except (Dropped, NotFinite) as why:
                return pack(Response(refusal=str(why)[:500]))

    def save_through(self, done: int | None = None) -> None:
        """Saves the experts, unless they are in a round after `done`."""
        if self.share is None or (done is not None and self._round > done):
            return
        with self._lock:
            if done is None or self._round <= done:
                self._save()
                if self._job.ends_with(done or 0):
                    self.share = None

    def _save(self) -> None:
        if (share := self.share) and self._unsaved:
            self._store.save_experts(share.states().items())
            self._unsaved = False

    def _answer(self, caller: str, question: Question) -> tuple[bytes, ...]:
        match question:
            case Begin():
                return self._begin(caller, question.round)
            case Collect():
                return self._give(caller, question)
            case Borrow():
                return self._lend()
        if self.share is None or caller != self._turn:
            raise Dropped("refused", "it is not this device's turn")
        if isinstance(question, Apply):
            rounds = self._job.rounds
            self._unsaved |= self.share.step(min(self._round - 1, rounds - 1) / rounds)
            return ()
        return (self._pass(self.share, question, wire_bits(self._job, caller, self._name)),)

    def _begin(self, caller: str, number: int) -> tuple[()]:
        from edgefl.methods.pooled_experts.model.share import LocalExperts

        if number != self._round:
            self._save()
        if self.share is None or self.share.experts != self.experts:
            self.share = LocalExperts(self._package, self.experts, self._store.expert)
        self.share.discard()
        self._round, self._turn = number, caller
        return ()

    def _pass(self, share: LocalExperts, question: Forward | Backward, bits: Bits) -> bytes:
        width = self._package.spec.model.width
        if isinstance(question, Backward):
            if not (count := share.waiting_rows(question.ticket)):
                raise Dropped("refused", "no forward pass waits for this gradient")
            gradient = decode_matrix(question.gradient, count, width)
            return encode_matrix(share.backward(question.ticket, gradient), bits)
        counts = {Expert(question.layer, n): count for n, count in question.counts.items()}
        if not counts or not counts.keys() <= share.experts:
            raise Dropped("refused", "it does not host these experts")
        # A caller that is short of memory runs each layer twice.
        limit, count = 2 * self._package.max_rows * len(self._package.stacks), sum(counts.values())
        if share.waiting_rows() + count > limit:
            raise Dropped("oversized", "a step of this job has fewer tokens")
        rows = decode_matrix(question.rows, count, width)
        return encode_matrix(share.forward(question.ticket, counts, rows), bits)

    def _give(self, caller: str, question: Collect) -> tuple[bytes, ...]:
        if not (self._shares or caller == self._name):
            raise Dropped("refused", NO_CONSENT)
        if question.expert is None:
            return ()
        if (expert := Expert(*question.expert)) not in self.experts:
            raise Dropped("refused", "it does not host this expert")
        self._save()
        # A bundle of 8 bits has these very levels, so rounding here loses nothing.
        bits: Bits = 8 if self._package.spec.train.bits == 8 else 32
        weights = self._store.expert(expert)
        return tuple(encode_matrix(weights[matrix], bits) for matrix in MATRICES)

    def _lend(self) -> tuple[bytes, ...]:
        if PooledSettings.of(self._job).backbone != "relay":
            raise Dropped("refused", "in this job a backbone stays on its device")
        if not self._lends:
            raise Dropped("refused", NO_CONSENT)
        state, names = self._store.backbone(), state_shapes(self._package.shapes)
        if state.keys() != names.keys():
            raise Dropped("refused", "it has taken no turn")
        return tuple(encode_matrix(state[name].reshape(1, -1), 32) for name in names)
