import socket
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import pytest

from deployment import wait_for
from edgefl import http_server
from edgefl.http_server import Handler, is_loopback, parse_listen, serve_http
from edgefl_models.errors import EdgeflError


class Echo(Handler):
    def do_GET(self):
        self.reply(200, b"hello", "text/plain")

    def do_POST(self):
        self.reply(200, self.read_body(int(self.headers["Content-Length"])), "text/plain")


@pytest.fixture
def address():
    with serve_http(parse_listen("0"), Echo) as bound:
        yield bound


def ask(address, **request):
    with closing(HTTPConnection(*address, timeout=30)) as connection:
        try:
            connection.request("GET", "/", **request)
            return connection.getresponse().status
        except ConnectionError:
            return None


@pytest.mark.parametrize(
    ("text", "host", "port", "loopback"),
    [
        ("8080", "127.0.0.1", 8080, True),
        ("LocalHost:1", "LocalHost", 1, True),
        ("[::1]:65535", "::1", 65535, True),
        ("0.0.0.0:80", "0.0.0.0", 80, False),
        ("[::]:80", "::", 80, False),
        ("127.0.0.1.example:80", "127.0.0.1.example", 80, False),
    ],
)
def test_address_is_parsed(text, host, port, loopback):
    assert parse_listen(text) == (host, port)
    assert is_loopback(host) == loopback
    assert str(parse_listen(text)).endswith(text)


@pytest.mark.parametrize("text", ["", "pi", "pi:", ":80", "::1:80", "65536", "-1", "http://pi:80"])
def test_bad_address_is_refused_with_examples(text):
    with pytest.raises(EdgeflError, match="HOST:PORT"):
        parse_listen(text)


def test_port_in_use_is_named(address):
    with pytest.raises(EdgeflError, match=f"{address}: .*in use"), serve_http(address, Echo):
        pass


def test_ipv6_is_served():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    with serve_http(parse_listen("[::1]:0"), Echo) as bound:
        assert ask(bound) == 200


def test_one_connection_carries_many_bodies(address):
    with closing(HTTPConnection(*address, timeout=30)) as connection:
        for body in (b"small", b"", bytes(1_000_000), b"again"):
            connection.request("POST", "/", body)
            assert connection.getresponse().read() == body
            assert connection.sock is not None


def test_unread_body_is_not_taken_for_a_request_and_does_not_lose_the_reply(address):
    body = b"GET / HTTP/1.1\r\n\r\n" * 300_000
    with socket.create_connection(address, timeout=30) as client, client.makefile("rb") as replies:
        client.sendall(b"GET / HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        assert replies.read().count(b"hello") == 1


def test_oversized_head_is_dropped(address):
    assert ask(address, headers={f"X-{n}": "x" * 30_000 for n in range(3)}) is None
    assert ask(address, headers={"X": "x" * 30_000}) == 200


@pytest.mark.parametrize("start", [b"GET /", b"POST / HTTP/1.1\r\nContent-Length: 9999\r\n\r\n"])
def test_client_that_drips_its_head_or_its_body_is_dropped(address, monkeypatch, start):
    monkeypatch.setattr(http_server, "TIMEOUT_S", 0.5)

    def is_dropped():
        try:
            client.sendall(b"x")
        except ConnectionError:
            return True

    with socket.create_connection(address, timeout=30) as client:
        client.sendall(start)
        assert wait_for(is_dropped, timeout_s=30)


def test_connections_past_the_limit_are_turned_away_until_one_ends(address, monkeypatch):
    monkeypatch.setattr(http_server, "TIMEOUT_S", 60)
    with ExitStack() as idle:
        for _ in range(http_server.MAX_CONNECTIONS):
            idle.enter_context(socket.create_connection(address))
        with socket.create_connection(address, timeout=30) as extra:
            assert extra.recv(100).startswith(b"HTTP/1.1 503")
    assert wait_for(lambda: ask(address) == 200, timeout_s=30)


def test_stopping_ends_open_connections_and_frees_the_port():
    with serve_http(parse_listen("0"), Echo) as bound:
        connection = HTTPConnection(*bound, timeout=5)
        connection.request("GET", "/")
        assert connection.getresponse().read() == b"hello"
    with closing(connection), suppress(ConnectionResetError):
        assert connection.sock.recv(1) == b""
    with serve_http(bound, Echo):
        assert ask(bound) == 200
