"""`--http HOST:PORT`, and an HTTP server that no client can hold up or fill.

It is the standard library's, with a deadline for each request and a limit on connections. waitress
and cheroot restart their timeouts with every byte, so a slow client can keep a connection for ever.
"""

import hmac
import io
import ipaddress
import json
import logging
import re
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

from edgefl_models.errors import EdgeflError

MAX_CONNECTIONS = 64
MAX_HEAD_BYTES = 64 * 1024
TIMEOUT_S = 10.0

_HOST = r"\[(?P<ipv6>[0-9A-Fa-f:.]+(%[\w.-]+)?)\]|(?P<name>[A-Za-z0-9_.-]{1,253})"
_LISTEN = re.compile(rf"(({_HOST}):)?(?P<port>[0-9]{{1,5}})")
_HOST_HEADER = re.compile(rf"({_HOST})(:[0-9]{{1,5}})?")
_BUSY = b"HTTP/1.1 503 Too Many Connections\r\nRetry-After: 1\r\nContent-Length: 0\r\n\r\n"

log = logging.getLogger(__name__)


class ListenAddress(NamedTuple):
    """The host and port on which a server listens."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_listen(text: str) -> ListenAddress:
    """A bare port is on loopback, and port 0 is any free one."""
    found = _LISTEN.fullmatch(text)
    if not found or int(found["port"]) > 65535:
        raise EdgeflError(
            f"--http {text[:300]!r} is not an address to listen on. Give PORT, HOST:PORT or "
            "[IPV6]:PORT with a port up to 65535, such as 8080, 0.0.0.0:8080 or [::1]:8080."
        )
    return ListenAddress(found["ipv6"] or found["name"] or "127.0.0.1", int(found["port"]))


def is_loopback(host: str) -> bool:
    """Asks no name server, whose answer another party may control."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_secret(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.strip().encode(), secret.encode())


class _BoundedReader(io.RawIOBase):
    """A socket's input, cut off after a total of time or of bytes."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def allow(self, count: int) -> None:
        self._left, self._deadline = count, time.monotonic() + TIMEOUT_S

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        seconds = self._deadline - time.monotonic()
        if seconds <= 0 or self._left <= 0:
            raise TimeoutError
        self._connection.settimeout(seconds)
        count = self._connection.recv_into(buffer, min(len(buffer), self._left))
        self._connection.settimeout(TIMEOUT_S)
        self._left -= count
        return count


class Handler(BaseHTTPRequestHandler):
    """One client's connection. A subclass adds `do_GET` and the like, each with one `reply`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self) -> None:
        super().setup()
        self.rfile.close()
        self._reader = _BoundedReader(self.connection)
        self.rfile = io.BufferedReader(self._reader)

    def handle_one_request(self) -> None:
        self._reader.allow(MAX_HEAD_BYTES)
        self._body_is_read = False
        super().handle_one_request()

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        """For a request that reaches no `do_` method. The standard answer would be a web page."""
        body = json.dumps({"error": f"{HTTPStatus(code).phrase}."}).encode() + b"\n"
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def version_string(self) -> str:
        return "edgefl"

    def log_message(self, format: str, *args: Any) -> None:
        """Silent, as a request's line may hold a token."""

    def requested_host(self) -> str:
        """The Host header's name or address, in lower case; empty if it is malformed."""
        found = _HOST_HEADER.fullmatch(self.headers.get("Host", "localhost").strip())
        return (found["ipv6"] or found["name"]).lower() if found else ""

    def bears(self, token: str) -> bool:
        """Whether the request has the header `Authorization: Bearer TOKEN`."""
        scheme, _, given = self.headers.get("Authorization", "").partition(" ")
        return scheme.lower() == "bearer" and is_secret(given, token)

    def read_body(self, length: int) -> bytes:
        """`length` is the Content-Length, which the caller has checked against its limit."""
        self._reader.allow(length)
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionAbortedError
        self._body_is_read = True
        return body

    def reply(
        self, status: int, body: bytes, content_type: str, headers: Mapping[str, str] | None = None
    ) -> None:
        self.send_response(status)
        always = {"Content-Type": content_type, "Content-Length": str(len(body))}
        always |= {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
        sized = self.headers.get("Content-Length", "0") != "0"
        unread = "Transfer-Encoding" in self.headers or (sized and not self._body_is_read)
        if unread:
            always["Connection"] = "close"
        for name, value in {**always, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
        if unread:
            self._discard_rest()

    def _discard_rest(self) -> None:
        """Closing on unread bytes resets the connection, and the client would miss the reply."""
        self.connection.shutdown(socket.SHUT_WR)
        self._reader.allow(sys.maxsize)
        while self.rfile.read(MAX_HEAD_BYTES):
            pass


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, address: ListenAddress, handler: Callable[..., Handler]) -> None:
        self.address_family, *_, where = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        self.connections: set[socket.socket] = set()
        super().__init__(where, handler)  # type: ignore[arg-type]

    def verify_request(self, request: Any, client_address: Any) -> bool:
        if len(self.connections) >= MAX_CONNECTIONS:
            with suppress(OSError):
                request.send(_BUSY)
            return False
        self.connections.add(request)
        return True

    def close_request(self, request: Any) -> None:
        self.connections.discard(request)
        super().close_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], OSError):
            log.exception("An HTTP request failed")


@contextmanager
def serve_http(address: ListenAddress, handler: Callable[..., Handler]) -> Iterator[ListenAddress]:
    """Serves on threads of its own, and yields the address with the port that it got."""
    try:
        server = _Server(address, handler)
    except (OSError, UnicodeError) as error:
        raise EdgeflError(
            f"Cannot listen on {address}: {getattr(error, 'strerror', None) or error}. "
            "Give --http an address of this machine and a free port."
        ) from error
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield address._replace(port=server.server_address[1])
        finally:
            server.shutdown()
            for connection in server.connections.copy():
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
