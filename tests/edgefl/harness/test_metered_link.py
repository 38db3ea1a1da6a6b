import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from edgefl.harness.brokers import LOOPBACK, free_port
from edgefl.harness.metered_link import LinkSpeed, MeteredLink


@contextmanager
def linked(speed):
    with (
        socket.create_server((LOOPBACK, 0)) as server,
        MeteredLink(server.getsockname()[1], speed) as link,
    ):
        yield link, server


@contextmanager
def ends(link, server):
    with socket.create_connection((LOOPBACK, link.port)) as client, server.accept()[0] as served:
        yield client, served


def send(sender, data):
    sender.sendall(data)
    sender.shutdown(socket.SHUT_WR)


def received(receiver):
    return b"".join(iter(lambda: receiver.recv(1 << 16), b""))


def test_any_bytes_cross_unchanged_and_are_counted_by_direction_and_moment():
    up, down = random.Random(0).randbytes(3_000_000), b"answer"
    with linked(LinkSpeed()) as (link, server), ends(link, server) as (client, served):
        before = time.time()
        with ThreadPoolExecutor() as pool:
            pool.submit(send, client, up)
            assert received(served) == up
        between = time.time()
        send(served, down)
        assert received(client) == down
    counts = [
        (link.up.bytes_by(at), link.down.bytes_by(at)) for at in (before, between, time.time())
    ]
    assert counts == [(0, 0), (len(up), 0), (len(up), len(down))]


def test_a_second_connection_gains_no_rate():
    with (
        linked(LinkSpeed(bytes_per_s=100_000, delay_s=0.1)) as (link, server),
        ends(link, server) as first,
        ends(link, server) as second,
    ):
        started = time.monotonic()
        for client, _ in (first, second):
            send(client, bytes(15_000))
        assert [len(received(served)) for _, served in (first, second)] == [15_000, 15_000]
        assert time.monotonic() - started >= 0.3 + 0.1


def test_a_missing_server_closes_the_connection():
    with (
        MeteredLink(free_port(), LinkSpeed()) as link,
        socket.create_connection((LOOPBACK, link.port)) as client,
    ):
        assert received(client) == b""


def test_a_link_can_turn_fast_under_an_open_connection():
    with linked(LinkSpeed(bytes_per_s=1)) as (link, server), ends(link, server) as (client, served):
        link.up.speed = LinkSpeed()
        send(client, bytes(10_000))
        served.settimeout(60)
        assert len(received(served)) == 10_000
