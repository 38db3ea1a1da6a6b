"""One device's slow link to a server. Unlike a faulty link, it carries any protocol."""

import asyncio
import time
from bisect import bisect_right
from contextlib import suppress
from typing import NamedTuple

from edgefl.harness.brokers import LOOPBACK
from edgefl.harness.proxy import Proxy, Streams

_READ_BYTES = 1 << 16
_SLICE_S = 0.02  # a slow link delivers this much of its time at once
_BUFFER_S = 0.5  # and takes this much ahead, before TCP holds the sender back


class LinkSpeed(NamedTuple):
    """A link's rate and delay in each direction. Without a rate it is as fast as the machine."""

    bytes_per_s: int | None = None
    delay_s: float = 0.0

    @property
    def slice_bytes(self) -> int:
        return int(self.bytes_per_s * _SLICE_S) + 1 if self.bytes_per_s else _READ_BYTES


class Direction:
    """One direction of a link, whose connections share its rate. It counts bytes above TCP."""

    def __init__(self, speed: LinkSpeed) -> None:
        self.speed = speed
        self._free_at = 0.0
        self._totals = [(0.0, 0)]

    def bytes_by(self, moment: float) -> int:
        """How many had entered at that `time.time()`."""
        return self._totals[bisect_right(self._totals, moment, key=lambda each: each[0]) - 1][1]

    async def carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        loop = asyncio.get_running_loop()
        under_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(256)

        async def take() -> None:
            with suppress(OSError):
                while data := await reader.read(self.speed.slice_bytes):
                    rate, delay_s = self.speed
                    self._totals.append((time.time(), self._totals[-1][1] + len(data)))
                    # A timetable, not a sleep for each slice: waking late then costs no rate.
                    busy_s = len(data) / rate if rate else 0.0
                    self._free_at = max(self._free_at, loop.time()) + busy_s
                    await under_way.put((self._free_at + delay_s, data))
                    await asyncio.sleep(self._free_at - _BUFFER_S - loop.time())
            await under_way.put((0.0, b""))

        taking = asyncio.create_task(take())
        try:
            with suppress(OSError):
                while (next_up := await under_way.get())[1]:
                    await asyncio.sleep(next_up[0] - loop.time())
                    writer.write(next_up[1])
                    await writer.drain()
                writer.write_eof()
        finally:
            taking.cancel()


class MeteredLink(Proxy):
    """A TCP proxy that limits and counts bytes: `up` from its clients, `down` from the server."""

    def __init__(self, server_port: int, speed: LinkSpeed) -> None:
        self.up, self.down = Direction(speed), Direction(speed)
        self._server_port = server_port

    async def _connect(self) -> Streams:
        return Streams(*await asyncio.open_connection(LOOPBACK, self._server_port))

    async def _carry(self, client: Streams, server: Streams) -> None:
        await asyncio.gather(
            self.up.carry(client.reader, server.writer),
            self.down.carry(server.reader, client.writer),
        )
