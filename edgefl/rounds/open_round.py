"""The round that is collecting updates. A crash loses it, and the devices send them again."""

import heapq
import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import NamedTuple

from msgspec import Struct

from edgefl.codecs import PayloadError
from edgefl.job import Job
from edgefl.rounds.roster import Roster
from edgefl.rounds.strategy import Strategy
from edgefl.seeds import derive_seed
from edgefl.wire.messages import Call, Update
from edgefl_models.weights import Weights

MIN_PATIENCE_S = 10.0


class Counted(Struct, frozen=True, array_like=True):
    """An update, and the round whose weights it was trained from."""

    id: bytes
    base: int


class Opening(NamedTuple):
    """What a round starts from. `notes` are those of the round before."""

    job: Job
    strategy: Strategy
    call: Call
    notes: dict[str, float]
    roster: Roster
    now: float


class OpenRound(ABC):
    """The base of every kind of round: whom it waits for, what it holds, and when it closes."""

    def __init__(self, opening: Opening) -> None:
        job, strategy, call = opening.job, opening.strategy, opening.call
        self.call = call
        self.number = call.base.round + 1
        self.opened_at = opening.now
        self.chosen: set[str] = set()
        self.held: dict[str, Counted] = {}
        self.has_unsaved = False
        self.rows = 0  # behind the updates held, each capped as its weight is
        self._job, self._roster = job, opening.roster
        self._strategy = strategy
        self._max_rows = job.aggregate.weight_cap * opening.roster.median_rows()
        self._losses: list[float] = []
        self._excusals: dict[str, tuple[float, float]] = {}  # its end, and the last hello before
        self._chosen_from: tuple[set[str], set[str]] | None = None

    @property
    def quorum(self) -> int:
        settings = self._job.round
        return settings.buffer or settings.quorum or self._roster.majority(settings.sample)

    @property
    def _answered(self) -> Collection[str]:
        return self.held

    @property
    def awaited(self) -> set[str]:
        return self.chosen.difference(self._answered)

    @property
    def waits_for(self) -> str:
        """In words, once it has enough devices. `{}` stands for the names of the `awaited`."""
        return "updates from {}"

    @property
    def loss(self) -> float | None:
        if not self._losses:
            return None
        return math.fsum(loss / len(self._losses) for loss in self._losses)

    @property
    def fault(self) -> str:
        """Why what the updates come to must change nothing. Asked when the round closes."""
        return ""

    @property
    def prepared(self) -> object:
        """What it has made ready for the next round, which a restart may lose."""
        return None

    def saved(self) -> bytes:
        """What must be on disk before the next notice, whenever it `has_unsaved`."""
        return b""

    def awaits(self, device: str) -> bool:
        return device in self.chosen and device not in self._answered

    def call_to(self, device: str) -> Call | None:
        return self.call if self.awaits(device) else None

    def request_to(self, device: str, nudging: bool) -> bytes:
        return b""

    def on_answer(self, device: str, content: bytes) -> None:
        """Raises PayloadError if it is unusable."""
        raise PayloadError("this job asks nothing")

    def wants(self, device: str, update_id: bytes) -> bool:
        """Whether an update that is not held could still count."""
        return True

    def choose(self, available: set[str], now: float) -> set[str]:
        """Lets go of those who left, and fills the places. Returns the newly chosen."""
        excused, before = self._excused(now), self._chosen_from
        if self.chosen and before and before[0] is available and before[1] == excused:
            return set()  # asked after every message, so it must not pass over the fleet each time
        self._chosen_from = available, excused
        available = available - excused
        self.chosen &= available | self.held.keys()
        newcomers = available - self.chosen - self.held.keys()
        if sample := self._job.round.sample:
            newcomers = set(heapq.nsmallest(sample - len(self.chosen), newcomers, key=self._lot))
        self.chosen |= newcomers
        return newcomers

    def _excused(self, now: float) -> set[str]:
        """One that has greeted since has started afresh, perhaps mended."""
        members = self._roster.members
        return {
            name
            for name, (end, greeted_at) in self._excusals.items()
            if now < end and members[name].greeted_at == greeted_at
        }

    def _lot(self, device: str) -> int:
        return derive_seed(self._job.seed, self.number, device)

    def excuse(self, device: str, now: float) -> None:
        """Stops waiting for a device whose update was refused; it would send the same again."""
        greeted_at = self._roster.members[device].greeted_at
        self._excusals[device] = now + self._job.round.deadline_s, greeted_at

    def hold(self, device: str, update: Update) -> None:
        """Counts an update in, or raises PayloadError and changes nothing."""
        self._add(device, update)
        self.held[device] = Counted(update.id, update.base.round)
        self.rows += min(update.rows, int(self._max_rows))
        if update.loss is not None:
            self._losses.append(update.loss)

    def _weight(self, rows: int) -> float:
        return min(1.0, rows / self._max_rows)

    @abstractmethod
    def _add(self, device: str, update: Update) -> None: ...

    @abstractmethod
    def mean(self) -> Weights:
        """What the round's updates come to. Asked once, when it closes."""

    def outliers(self) -> set[str]:
        return set()

    def notes(self) -> dict[str, float]:
        """Committed with the round, and handed to the next one. Asked after `mean`."""
        return {}

    def may_close(self, now: float) -> bool:
        if len(self.held) < self.quorum:
            return False
        past_deadline = now >= self.opened_at + self._job.round.deadline_s
        everyone_answered = self.held.keys() >= self.chosen
        return bool(self._job.round.buffer) or everyone_answered or past_deadline
