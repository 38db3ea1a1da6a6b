"""The side of a line that answers. It hands each request over once, and keeps the last reply."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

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

PARTS_PER_SIGN_OF_LIFE = 4


class Incoming(NamedTuple):
    """A whole request. The program carries it out, and answers with `on_done`."""

    line: bytes
    call: int
    request: bytes


class Callee:
    """The answering side of one party's calls. `token` draws random bytes."""

    def __init__(self, token: Callable[[], bytes], max_bytes: int) -> None:
        self._token, self._max_bytes = token, max_bytes
        self._challenges: deque[bytes] = deque(maxlen=16)
        self._line = token()
        self._reply: bytes | None = None
        self._begin(0)

    def on_frame(self, frame: Message) -> list[Message | Incoming]:
        if isinstance(frame, Dial):
            return [*self._on_dial(frame)]
        if not isinstance(frame, Request | Probe):
            return []
        if frame.line != self._line:
            return [Hangup(frame.line)]
        if frame.call < self._call:
            return []
        if frame.call > self._call:
            self._begin(frame.call)
        return self._on_request(frame) if isinstance(frame, Request) else [*self._on_probe(frame)]

    def on_done(self, task: Incoming, reply: bytes) -> list[Message]:
        if (task.line, task.call) != (self._line, self._call):
            return []  # the caller has given it up
        self._reply = reply
        return parts(Reply, task.line, task.call, reply)

    def _begin(self, call: int) -> None:
        self._call = call
        self._request: Reassembly | None = Reassembly(self._max_bytes)  # None once handed over
        self._reply = None

    def _on_dial(self, dial: Dial) -> list[Message]:
        if dial.challenge not in self._challenges:
            self._challenges.append(dial.challenge)
            self._line = self._token()
            self._begin(0)
        newest = dial.challenge == self._challenges[-1]
        return [Line(dial.challenge, self._line)] if newest else []

    def _on_request(self, part: Request) -> list[Message | Incoming]:
        if self._request is None or not self._request.add(part):
            return []
        if (whole := self._request.whole()) is not None:
            self._request = None
            return [Incoming(self._line, self._call, whole)]
        due = len(self._request.slices) % PARTS_PER_SIGN_OF_LIFE == 0
        return [CallState(self._line, self._call, 0)] if due else []

    def _on_probe(self, probe: Probe) -> list[Message]:
        line, call = self._line, self._call
        if self._reply is None:
            missing = self._request.missing() if self._request else ()
            return [CallState(line, call, probe.turn, missing)]
        again = parts(Reply, line, call, self._reply, probe.wanted)
        return [*again, CallState(line, call, probe.turn, replied=True)]
