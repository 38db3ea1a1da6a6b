"""The one queue from which a program's loop takes everything that happens."""

import queue
import threading
from contextlib import suppress

from edgefl.transport.link import Packet

TICK_S = 0.25
MAX_QUEUED_BYTES = 16 * 2**20
_EVENT_OVERHEAD_BYTES = 256


def _size(event: object) -> int:
    return len(event.payload) + _EVENT_OVERHEAD_BYTES if isinstance(event, Packet) else 0


class Events:
    """A program's event queue. When it is full, the network thread waits, and so does TCP."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._room = threading.Condition()
        self._queued_bytes = 0
        self._closed = False

    def post(self, event: object) -> None:
        with self._room:
            if isinstance(event, Packet):
                self._room.wait_for(lambda: self._closed or self._queued_bytes < MAX_QUEUED_BYTES)
            if not self._closed:
                self._queued_bytes += _size(event)
                self._queue.put(event)

    def next(self) -> object:
        """The next event, or None after a tick without one."""
        event = None
        with suppress(queue.Empty):
            event = self._queue.get(timeout=TICK_S)
        with self._room:
            self._queued_bytes -= _size(event)
            self._room.notify()
        return event

    def close(self) -> None:
        with self._room:
            self._closed = True
            self._room.notify_all()
