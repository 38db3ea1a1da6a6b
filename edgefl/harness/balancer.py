"""One address for several brokers, as a TCP load balancer gives it."""

import asyncio
import itertools
from collections.abc import Sequence
from contextlib import suppress

from edgefl.harness.brokers import LOOPBACK
from edgefl.harness.proxy import Proxy


class Balancer(Proxy):
    """Takes the ports in turn, and passes over those that refuse. `taken` lists its choices."""

    def __init__(self, ports: Sequence[int]) -> None:
        self.taken: list[int] = []
        self._count, self._ports = len(ports), itertools.cycle(ports)

    async def _carry(
        self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter
    ) -> None:
        try:
            for port in itertools.islice(self._ports, self._count):
                with suppress(ConnectionRefusedError):
                    from_broker, to_broker = await asyncio.open_connection(LOOPBACK, port)
                    self.taken.append(port)
                    await asyncio.gather(
                        _pipe(from_client, to_broker), _pipe(from_broker, to_client)
                    )
                    return
        finally:
            to_client.close()


async def _pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        with suppress(OSError):
            while data := await reader.read(2**18):
                writer.write(data)
                await writer.drain()
    finally:
        writer.close()
