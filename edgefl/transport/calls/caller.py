"""The side of a line that asks. It has the only timer, and a timer never resends anything large."""

from collections.abc import Callable
from enum import Enum

from edgefl.transport.calls.frames import (
    CallState,
    Dial,
    Hangup,
    Line,
    Probe,
    Reassembly,
    Reply,
    Request,
    parts,
)
from edgefl.wire.messages import Message

PROBE_AFTER_S = 0.3


class Failure(Enum):
    """Why a call got no reply."""

    SILENT = "it did not answer"
    FORGOTTEN = "it has restarted"


class Caller:
    """The calling side, towards one party. `outcome` is None while a call is open."""

    def __init__(self, token: Callable[[], bytes], max_bytes: int, patience_s: float) -> None:
        self.outcome: bytes | Failure | None = b""
        self.moved_at = 0.0  # when bytes last got through
        self._token, self._max_bytes, self._patience_s = token, max_bytes, patience_s
        self._challenge = b""
        self._line: bytes | None = None
        self._call = self._turn = 0
        self._fresh_from = 1  # the first probe that travels behind all that was sent or asked for
        self._missing: tuple[int, ...] = ()
        self._request = b""
        self._reply = Reassembly(max_bytes)
        self._heard_at = self._probe_at = 0.0

    def start(self, request: bytes, now: float) -> list[Message]:
        """An open call is given up."""
        self.outcome, self._request, self._reply = None, request, Reassembly(self._max_bytes)
        self._call, self._fresh_from, self._missing = self._call + 1, self._turn + 1, ()
        self._hear(now)
        if self._line is None:
            self._challenge = self._token()
            return [Dial(self._challenge)]
        return parts(Request, self._line, self._call, request)

    def on_frame(self, frame: Message, now: float) -> list[Message]:
        if self.outcome is not None:
            return []
        match frame:
            case Line() if self._line is None and frame.challenge == self._challenge:
                self._line = frame.line
                self._hear(now)
                return parts(Request, frame.line, self._call, self._request)
            case Hangup() if frame.line == self._line:
                self._end(Failure.FORGOTTEN)
            case Reply() if self._is_current(frame) and self._reply.add(frame):
                self._hear(now, moved=True)
                if (whole := self._reply.whole()) is not None:
                    self._end(whole)
            case CallState() if self._is_current(frame):
                return self._on_standing(frame, now)
        return []

    def on_tick(self, now: float, link_moved_at: float = 0.0) -> list[Message]:
        """While other calls move bytes over the same link, this one may only be queued."""
        if self.outcome is not None:
            return []
        if now >= max(self._heard_at, link_moved_at) + self._patience_s:
            self._end(Failure.SILENT)
        elif now >= self._probe_at:
            return [self._probe(now)]
        return []

    def give_up(self) -> None:
        if self.outcome is None:
            self._end(Failure.SILENT)

    def _is_current(self, frame: Reply | CallState) -> bool:
        return (frame.line, frame.call) == (self._line, self._call)

    def _on_standing(self, standing: CallState, now: float) -> list[Message]:
        working = not (standing.missing or standing.replied)
        # A link that lets only small packets through must still wear out the patience.
        if working or standing.missing != self._missing:
            self._hear(now, moved=standing.turn == 0)
        self._missing = standing.missing
        if working or standing.turn < self._fresh_from:
            return []
        self._fresh_from = self._turn + 1
        again = parts(Request, standing.line, self._call, self._request, standing.missing)
        return [*again, self._probe(now, self._reply.missing() if standing.replied else ())]

    def _probe(self, now: float, wanted: tuple[int, ...] = ()) -> Message:
        self._turn += 1
        self._probe_at = now + max(PROBE_AFTER_S, (now - self._heard_at) / 8)
        if self._line is None:
            return Dial(self._challenge)
        return Probe(self._line, self._call, self._turn, wanted)

    def _hear(self, now: float, moved: bool = False) -> None:
        self._heard_at, self._probe_at = now, now + PROBE_AFTER_S
        if moved:
            self.moved_at = now

    def _end(self, outcome: bytes | Failure) -> None:
        self.outcome, self._request, self._reply = outcome, b"", Reassembly(0)
        if isinstance(outcome, Failure):
            self._line = None
