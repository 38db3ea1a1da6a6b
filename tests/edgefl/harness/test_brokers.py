import os
import queue
import socket
import sys
from contextlib import closing

import pytest

from edgefl.harness.brokers import KINDS, Broker, free_port, installed, serve_embedded
from edgefl.harness.processes import Child
from edgefl.transport.address import parse_address
from edgefl.transport.connection import BrokerError, Connection
from edgefl_models.errors import EdgeflError


def echoed(url, payload):
    received = queue.SimpleQueue()
    client = Connection(parse_address(url), "echo", ["t"], lambda _, got: received.put(got))
    with closing(client):
        client.publish("t", payload)
        return received.get(timeout=30)


@pytest.mark.parametrize("kind", KINDS)
def test_broker_carries_a_full_chunk_before_and_after_a_restart(kind):
    if not installed(kind) and not os.environ.get("CI"):
        pytest.skip(f"{kind} is not installed")
    chunk = bytes(range(256)) * 240
    with Broker(kind) as broker:
        assert echoed(broker.url, chunk) == chunk
        broker.kill()
        with pytest.raises(BrokerError, match="refused"):
            echoed(broker.url, chunk)
        broker.start()
        assert echoed(broker.url, chunk) == chunk


def test_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        with pytest.raises(EdgeflError, match=f"Port {port} .* in use"):
            serve_embedded(port)


def test_embedded_broker_stops_cleanly_while_a_client_is_connected(tmp_path):
    port = free_port()
    code = (
        "from edgefl.harness.brokers import serve_embedded\n"
        f"serve_embedded({port}, on_ready=lambda: print(flush=True))"
    )
    with Child([sys.executable, "-c", code], log=tmp_path / "log", stdout_pipe=True) as child:
        child.process.stdout.readline()
        with closing(Connection(parse_address(f"mqtt://127.0.0.1:{port}"), "a", ["t"], print)):
            child.stop()
    assert (child.process.returncode, child.last_words()) == (0, "")


def test_unknown_kind_lists_the_known_ones():
    with pytest.raises(EdgeflError, match="embedded, mosquitto, nats"):
        Broker("emqx")


@pytest.mark.parametrize("broker_kind", KINDS, indirect=True)
def test_client_is_cut_off_when_another_takes_its_id(broker):
    with closing(Connection(parse_address(broker.url), "echo", ["t"], print)) as first:
        assert echoed(broker.url, b"second") == b"second"
        assert first.lost.wait(10)
