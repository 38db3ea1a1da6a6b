"""Notices a transfer that makes no progress, by the requests that are repeated for it.

A broker may drop large packets and pass small ones. Both sides then go on asking without an error.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from edgefl.wire.envelope import MAX_PACKET_BYTES
from edgefl.wire.messages import (
    Fetch,
    Message,
    Notice,
    Piece,
    Receipt,
    Snapshot,
    Status,
    Steps,
    Update,
    Want,
)

STALLED_AFTER_TRIES = 4
STALLED_AFTER_S = 30.0
# A party that still waits asks at least every ten minutes.
FORGOTTEN_AFTER_S = 1500.0

NO_PROGRESS = "makes no progress"
_ADVICE = f"Check that the broker passes messages of {MAX_PACKET_BYTES // 1024} KiB"


@dataclass
class _Tries:
    """The tries at one way's transfer since it last moved."""

    count: int = 0
    first_at: float = 0.0
    last_at: float = 0.0
    signs: dict[type[Message], object] = field(default_factory=dict)

    def add(self, now: float) -> None:
        if not self.count or now - self.last_at >= FORGOTTEN_AFTER_S:
            self.count, self.first_at = 0, now
        self.count, self.last_at = self.count + 1, now

    def compare(self, message: Message, sign: object) -> None:
        """A sign that differs from that in the last such message shows progress."""
        if self.signs.get(type(message)) != sign:
            self.count, self.signs[type(message)] = 0, sign

    def is_stalled(self, now: float) -> bool:
        lasting = self.last_at - self.first_at >= STALLED_AFTER_S
        recent = now - self.last_at < FORGOTTEN_AFTER_S
        return self.count >= STALLED_AFTER_TRIES and lasting and recent


class Stalls:
    """A count of the fruitless tries to send to each party, and to receive from it."""

    def __init__(self) -> None:
        self._sending: defaultdict[str, _Tries] = defaultdict(_Tries)
        self._receiving: defaultdict[str, _Tries] = defaultdict(_Tries)

    def on_sent(self, party: str, message: Message, now: float) -> None:
        match message:
            case Fetch() | Want() | Receipt(wanted=[_, *_]):
                self._receiving[party].add(now)
            case Update():
                self._sending[party].compare(message, message.id)
                self._sending[party].add(now)

    def on_received(self, party: str, message: Message, now: float) -> None:
        sending = self._sending[party]
        match message:
            case Fetch() | Want():
                sending.compare(message, message)
                sending.add(now)
            case Receipt(wanted=[_, *_]):
                sending.compare(message, (message.transfer, message.wanted))
                sending.add(now)
            case Status():
                sending.compare(message, (message.version, message.release))
            case Notice(verdict=verdict) if verdict and verdict.outcome != "missing":
                sending.count = 0
            case Piece() | Snapshot() | Steps() | Update():
                self.on_chunk(party)

    def on_chunk(self, party: str) -> None:
        self._receiving.pop(party, None)

    def asks_in_vain(self, party: str) -> bool:
        return self._sending[party].count >= STALLED_AFTER_TRIES

    def stalled(self, now: float) -> dict[str, str]:
        return {
            party: f"a transfer {way} {'this device' if party else 'the gateway'} {NO_PROGRESS}. "
            + _ADVICE
            for way, parties in (("to", self._sending), ("from", self._receiving))
            for party, tries in parties.items()
            if tries.is_stalled(now)
        }
