"""Carries calls over a channel, and gives their rules a clock and a thread."""

import queue
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from edgefl.transport.calls.callee import Callee, Incoming
from edgefl.transport.calls.caller import Caller, Failure
from edgefl.transport.calls.frames import TO_CALLEE
from edgefl.transport.endpoint import Channel
from edgefl.wire.envelope import MAX_PACKET_BYTES
from edgefl.wire.errors import Dropped
from edgefl.wire.messages import Message

TICK_S = 0.1


class Closed(Exception):
    """The program is ending, or has left the job."""


def _token() -> bytes:
    return secrets.token_bytes(16)


class Calling:
    """One party's calls, both ways.

    One thread at a time may call. `serve` answers others, on `workers` threads. `serve` takes a
    caller's name and its request, and must not raise. `moved_bytes` counts the packets of this
    party's own calls, both ways.
    """

    def __init__(
        self,
        channel: Channel,
        publish: Callable[[str, bytes], None],
        serve: Callable[[str, bytes], bytes],
        *,
        max_bytes: int,
        patience_s: float,
        workers: int = 1,
    ) -> None:
        self.moved_bytes = 0
        self._channel, self._publish, self._serve = channel, publish, serve
        self._callers: dict[str, Caller] = defaultdict(
            lambda: Caller(_token, max_bytes, patience_s)
        )
        self._callees: dict[str, Callee] = defaultdict(lambda: Callee(_token, max_bytes))
        self._news = threading.Condition()
        self._closed = False
        self._tasks: queue.SimpleQueue[tuple[str, Incoming] | None] = queue.SimpleQueue()
        self._workers = [
            threading.Thread(target=self._work, daemon=True, name="calls") for _ in range(workers)
        ]
        for worker in self._workers:
            worker.start()

    def start(self, requests: Mapping[str, bytes]) -> None:
        with self._news:
            for name, request in requests.items():
                self._send(name, self._callers[name].start(request, time.monotonic()))

    def wait(self, names: Iterable[str]) -> dict[str, bytes | Failure]:
        with self._news:
            callers = {name: self._callers[name] for name in names}
            while not self._closed:
                moved_at = max((each.moved_at for each in callers.values()), default=0.0)
                for name, caller in callers.items():
                    self._send(name, caller.on_tick(time.monotonic(), moved_at))
                ended = {n: c.outcome for n, c in callers.items() if c.outcome is not None}
                if len(ended) == len(callers):
                    return ended
                self._news.wait(TICK_S)
        raise Closed

    def receive(self, sender: str, packet: bytes) -> None:
        """Raises Dropped."""
        if len(packet) > MAX_PACKET_BYTES:
            raise Dropped("oversized", f"a packet of {len(packet):,} bytes")
        frame = self._channel.open(sender, packet)
        with self._news:
            if isinstance(frame, TO_CALLEE):
                for action in self._callees[sender].on_frame(frame):
                    if isinstance(action, Incoming):
                        self._tasks.put((sender, action))
                    else:
                        self._send(sender, [action])
                return
            self.moved_bytes += len(packet)
            caller = self._callers[sender]
            self._send(sender, caller.on_frame(frame, time.monotonic()))
            if caller.outcome is not None:
                self._news.notify_all()

    def give_up(self, name: str) -> None:
        """Ends an open call at once, as if that party had stayed silent."""
        with self._news:
            self._callers[name].give_up()
            self._news.notify_all()

    def hang_up_on(self, caller: str) -> None:
        """Frees what is kept for it. Its next call fails, as after a restart."""
        with self._news:
            self._callees.pop(caller, None)

    def close(self, *, wait: bool = False) -> None:
        with self._news:
            self._closed = True
            self._news.notify_all()
        for _ in self._workers:
            self._tasks.put(None)
        for worker in self._workers if wait else ():
            worker.join()

    def _work(self) -> None:
        for sender, task in iter(self._tasks.get, None):
            reply = self._serve(sender, task.request)
            with self._news:
                if callee := self._callees.get(sender):
                    self._send(sender, callee.on_done(task, reply))

    def _send(self, recipient: str, frames: Iterable[Message]) -> None:
        for frame in frames:
            try:
                packet = self._channel.seal(recipient, frame)
            except Dropped:
                return  # revoked just now; the call ends as a silent party's does
            self._publish(recipient, packet)
            self.moved_bytes += len(packet) * isinstance(frame, TO_CALLEE)
