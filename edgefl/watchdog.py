"""Tells systemd that a program has started, and that its loop still turns."""

import os
import socket
import time
from contextlib import suppress

BEATS_PER_TIMEOUT = 4


class Watchdog:
    """The client of systemd's watchdog. It does nothing unless the unit has `Type=notify`."""

    def __init__(self) -> None:
        name = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + name[1:] if name.startswith("@") else name
        self._interval_s = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6 / BEATS_PER_TIMEOUT
        self._next_beat = 0.0

    def ready(self) -> None:
        self._notify(b"READY=1")

    def beat(self) -> None:
        """Cheap enough to call on every turn of a loop."""
        if self._interval_s and (now := time.monotonic()) >= self._next_beat:
            self._next_beat = now + self._interval_s
            self._notify(b"WATCHDOG=1")

    def _notify(self, message: bytes) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(message, socket.MSG_DONTWAIT, self._address)
