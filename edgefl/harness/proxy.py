"""What every emulated link shares: a listener on loopback, served by a thread of its own."""

import asyncio
import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import NamedTuple, TypeVar

from edgefl.harness.brokers import LOOPBACK

Link = TypeVar("Link", bound="Proxy")


class Streams(NamedTuple):
    """The two directions of a TCP connection."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class Proxy(ABC):
    """A TCP proxy. Once entered, it listens on `port`. Leaving ends every connection."""

    def __enter__(self: Link) -> Link:
        self._sessions: set[asyncio.Task[None]] = set()
        self._writers: set[asyncio.StreamWriter] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        listening = asyncio.start_server(self._accept, LOOPBACK, 0, backlog=1024)
        self._server = asyncio.run_coroutine_threadsafe(listening, self._loop).result()
        self.port: int = self._server.sockets[0].getsockname()[1]
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @abstractmethod
    async def _connect(self) -> Streams:
        """A connection to the server, for a client that has just come."""

    @abstractmethod
    async def _carry(self, client: Streams, server: Streams) -> None:
        """One connection, to its end."""

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writers.add(writer)
        session = asyncio.create_task(self._serve(Streams(reader, writer)))
        self._sessions.add(session)
        session.add_done_callback(self._sessions.discard)

    async def _serve(self, client: Streams) -> None:
        writers = {client.writer}
        try:
            with suppress(OSError):
                server = await self._connect()
                writers.add(server.writer)
                self._writers |= writers
                await self._carry(client, server)
        finally:
            self._writers -= writers
            for writer in writers:
                writer.close()

    def _abort_all(self) -> None:
        while self._writers:
            self._writers.pop().transport.abort()
        for session in self._sessions:
            session.cancel()

    async def _close(self) -> None:
        self._server.close()
        self._abort_all()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
