"""A round of which the gateway uses only the sum: who is in it, what each weighs, when it ends."""

import functools
from collections.abc import Mapping

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from edgefl.codecs.linear import LinearCodec, OpenedSum
from edgefl.codecs.ring import Numbers, Ring
from edgefl.privacy.secure_aggregation.records import FULL_WEIGHT
from edgefl.rounds.device_state import name_of
from edgefl.rounds.open_round import MIN_PATIENCE_S, Counted, Opening, OpenRound
from edgefl.wire.messages import Call, Update
from edgefl_models.weights import Weights

FORMAT = 1
FAILED_SUMS = "failed_sums"  # a note: how many in a row


class SavedAttempt(Struct, frozen=True):
    """What a restarted gateway takes an attempt up from. `total` comes once it is complete."""

    format: int
    call: Call
    weights: dict[str, int]
    masks: bytes = b""
    held: dict[str, Counted] = {}
    rows: int = 0
    total: bytes = b""


def whole_weights(shares: Mapping[str, float]) -> dict[str, int]:
    """In proportion, but none above half of their total."""
    *others, largest = sorted(shares.values())
    cap = min(largest, sum(others)) or largest
    return {name: max(1, round(FULL_WEIGHT * min(1, each / cap))) for name, each in shares.items()}


class SummedRound(OpenRound):
    """A round of a linear codec. It is one or more attempts, each with its members fixed.

    A device scales its update by its weight, so none is called before all members are known.
    `chosen` holds those that the attempt still counts on.
    """

    def __init__(self, opening: Opening, shared: Weights, saved: bytes, prepared: object) -> None:
        """`saved` is from this round, before a restart, and `prepared` from the round before."""
        super().__init__(opening)
        assert isinstance(self._strategy.up, LinearCodec)
        self._codec, self._shared = self._strategy.up, shared
        self._notes, self._prepared = opening.notes, prepared
        self._patience_s = max(self._job.round.deadline_s, MIN_PATIENCE_S)
        self._last_available: set[str] | None = None
        self._begin_attempt(opening.now)
        if saved:
            attempt = msgspec.msgpack.decode(saved, type=SavedAttempt)
            none_revoked = attempt.held.keys() <= self._roster.members.keys()
            if attempt.call.base == self.call.base and none_revoked:
                self._resume(attempt)

    def _ring_of_plan(self) -> Ring:
        return self._codec.ring(self.call.plan)

    @property
    def waits_for(self) -> str:
        if not self._weights:
            return "devices that are still starting"
        return super().waits_for if self.awaited else "members of the round's sum to come back"

    def call_to(self, device: str) -> Call | None:
        return self._call_for(device) if device in self._weights and self.awaits(device) else None

    def wants(self, device: str, update_id: bytes) -> bool:
        return device in self._weights and update_id.startswith(name_of(self._call_for(device)))

    def _call_for(self, device: str) -> Call:
        return replace(self.call, weight=self._weights[device] / self._all_weight)

    def _add(self, device: str, update: Update) -> None:
        self._total += self._ring.unpack(update.payload)

    def choose(self, available: set[str], now: float) -> set[str]:
        """Also moves on to the next phase or attempt. Returns those who have a new request."""
        if available is self._last_available and len(self._answered) < len(self.chosen):
            return set()  # asked after every message, so passes over the fleet wait for a tick
        self._last_available = available
        if self._weights:
            unexcused = available - self._excused(now)
            called = self._collect(unexcused, now)
            if not self._is_lost(unexcused, now):
                return called
            self._begin_attempt(now)
        return self._gather(available, now)

    def _begin_attempt(self, now: float) -> None:
        self._weights: dict[str, int] = {}
        self._phase_at, self._is_summed = now, False
        self.chosen, self.held, self.rows, self._losses = set(), {}, 0, []

    def _gather(self, available: set[str], now: float) -> set[str]:
        self._choose(available, now)
        if len(self.chosen) < self.quorum or self._expects_more(now):
            return set()
        return self._fix_members(self.chosen, now)

    def _choose(self, available: set[str], now: float) -> set[str]:
        if len(self.chosen) < self.quorum:  # waiting for the others starts with the quorum
            self._phase_at = now
        return super().choose(available, now)

    def _expects_more(self, now: float) -> bool:
        """A device that comes a moment after the members are fixed would miss the round."""
        full = len(self.chosen) == self._job.round.sample
        patient = now < self._phase_at + self._patience_s
        return patient and not full and self._roster.expects_more(self._phase_at, now)

    def _fix_members(self, members: set[str], now: float) -> set[str]:
        roster = self._roster
        self._max_rows = self._job.aggregate.weight_cap * roster.median_rows()
        weights = whole_weights({n: self._weight(roster.members[n].rows or 1) for n in members})
        plan = self._codec.plan_sum(self._shared, self.number, self._notes, len(members))
        self._set_terms(replace(self.call, plan=plan), weights)
        self._phase_at, self.has_unsaved = now, True
        return set(members)

    def _set_terms(self, call: Call, weights: dict[str, int]) -> None:
        self.call, self._weights, self._all_weight = call, weights, sum(weights.values())
        self.chosen = weights.keys() & self._roster.members.keys()
        self._ring = self._ring_of_plan()
        self._total: Numbers = np.zeros(self._ring.length, np.uint32)

    def _collect(self, available: set[str], now: float) -> set[str]:
        """A member that has left may come back, until the others have made the sum."""
        before, self.chosen = self.chosen, (self._weights.keys() & available) | self.held.keys()
        overdue = now >= self._phase_at + self._job.round.deadline_s
        if (overdue or not self.awaited) and self._is_enough(set(self.held)):
            return self._on_summed(now)
        return self.chosen - before

    def _is_enough(self, devices: set[str]) -> bool:
        return len(devices) >= self.quorum

    def _on_summed(self, now: float) -> set[str]:
        self._is_summed = True
        return set()

    def _is_lost(self, available: set[str], now: float) -> bool:
        """Giving up drops the updates made, so it needs another attempt that could do better."""
        if self._is_enough(self.chosen) or len(available) < self.quorum:
            return False
        members = self._roster.members
        expected = {n for n in self._weights if n in members and not members[n].is_unable}
        may_return = (expected | self.held.keys()) - self._gone(now)
        return now >= self._phase_at + self._patience_s or not self._is_enough(may_return)

    def _gone(self, now: float) -> set[str]:
        return self._excused(now) - self.held.keys()

    def saved(self) -> bytes:
        return msgspec.msgpack.encode(self._as_saved())

    def _as_saved(self) -> SavedAttempt:
        return SavedAttempt(FORMAT, self.call, self._weights)

    def _resume(self, saved: SavedAttempt) -> None:
        self._set_terms(saved.call, saved.weights)

    def may_close(self, now: float) -> bool:
        return self._is_summed

    @functools.cached_property
    def _opened(self) -> OpenedSum:
        weights = [self._weights[name] / self._all_weight for name in sorted(self.held)]
        total = self._total[: self._codec.ring(self.call.plan).length]
        return self._codec.open_sum(total, self._shared, self.call.plan, weights)

    @property
    def fault(self) -> str:
        return self._opened.fault

    def mean(self) -> Weights:
        return self._opened.mean

    def notes(self) -> dict[str, float]:
        failed = {FAILED_SUMS: self._notes.get(FAILED_SUMS, 0) + 1} if self.fault else {}
        return self._opened.notes | failed
