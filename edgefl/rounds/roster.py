"""What the gateway knows of each device."""

import statistics
from dataclasses import dataclass
from random import Random

from msgspec import Struct

from edgefl.rounds.backoff import Backoff
from edgefl.wire.messages import Status, Verdict

# Two heartbeats may be lost before a device counts as absent.
ABSENT_AFTER_S = 1500.0
FIRST_NUDGE_S = 3.0
LAST_NUDGE_S = 600.0


class Remembered(Struct, frozen=True):
    """What a restarted gateway needs to choose and weigh devices as it would have."""

    rows: int = 0
    available: bool = False


@dataclass
class Member:
    status: Status
    nudge: Backoff
    heard_at: float
    rows: int = 0  # the last count above zero
    absent: bool = False
    asked_at: float | None = None  # of the oldest nudge that it has not answered
    verdict: Verdict | None = None  # on its last update, if that will not be counted

    @property
    def available(self) -> bool:
        ready = self.status.activity in ("idle", "training") and self.status.rows > 0
        return ready and not self.absent

    @property
    def has_left(self) -> bool:
        return self.status.activity in ("stopped", "needs-upgrade")

    @property
    def state(self) -> str:
        return "absent" if self.absent and not self.has_left else self.status.activity


class Roster:
    def __init__(self, remembered: dict[str, Remembered], now: float, random: Random) -> None:
        self.members: dict[str, Member] = {}
        self._random = random
        for name, known in remembered.items():
            member = self.hear(name, now)
            member.status = Status("idle", known.rows)
            member.rows, member.absent = known.rows, not known.available

    def expect(self, names: list[str], now: float) -> None:
        """Adds devices that enrolled since the last commit, so that they are nudged."""
        for name in names:
            if name not in self.members:
                self.hear(name, now).absent = True

    def hear(self, name: str, now: float) -> Member:
        if name not in self.members:
            nudge = Backoff(FIRST_NUDGE_S, LAST_NUDGE_S, self._random)
            self.members[name] = Member(Status("joining"), nudge, now)
        member = self.members[name]
        member.heard_at, member.absent, member.asked_at = now, False, None
        return member

    def mark_silent(self, now: float, patience_s: float) -> None:
        for member in self.members.values():
            ignores = member.asked_at is not None and now - member.asked_at >= patience_s
            member.absent |= ignores or now - member.heard_at >= ABSENT_AFTER_S

    def available(self) -> set[str]:
        return {name for name, member in self.members.items() if member.available}

    def median_rows(self) -> int:
        return statistics.median_low([m.rows for m in self.members.values() if m.rows] or [1])

    def remembered(self) -> dict[str, Remembered]:
        return {name: Remembered(m.rows, m.available) for name, m in self.members.items()}
