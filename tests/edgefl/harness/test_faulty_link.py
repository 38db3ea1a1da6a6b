import queue
import time
from contextlib import ExitStack, closing

import pytest

from edgefl.harness.brokers import Broker
from edgefl.harness.faults import Faults
from edgefl.harness.faulty_link import FaultyLink
from edgefl.transport.address import parse_address
from edgefl.transport.connection import BrokerError, Connection
from edgefl_models.errors import EdgeflError

# More than paho keeps in flight, so an unacknowledged loss would stall the sender.
MESSAGES = [b"message %03d" % n for n in range(100)]


@pytest.fixture(scope="module")
def broker():
    with Broker() as running:
        yield running


@pytest.fixture
def connect():
    with ExitStack() as clients:

        def connect(url, name, topics=()):
            inbox = queue.SimpleQueue()
            client = Connection(parse_address(url), name, topics, lambda _, got: inbox.put(got))
            return clients.enter_context(closing(client)), inbox

        yield connect


@pytest.fixture
def through(broker, connect):
    def through(faults, messages=MESSAGES, way="up", seed=0):
        with FaultyLink(broker.url, faults, seed) as link:
            ends = (link.url, broker.url) if way == "up" else (broker.url, link.url)
            (sender, _), (receiver, inbox) = connect(ends[0], "s"), connect(ends[1], "r", ["t"])
            for message in messages:
                sender.publish("t", message)
            traffic = getattr(link, way)
            while traffic.messages < len(messages):
                time.sleep(0.005)
            link.restore()  # Returns once the link has handled the last message.
            count = len(messages) - traffic.lost + traffic.repeated
            arrived = [inbox.get(timeout=30) for _ in range(count)]
            sender.close()
            receiver.close()
            assert inbox.empty()
        return arrived, traffic

    return through


@pytest.mark.parametrize("way", ["up", "down"])
def test_clean_link_changes_nothing_and_counts_bytes(through, way):
    messages = [b"", b"x" * 124, bytes(range(256)) * 240]
    arrived, traffic = through(Faults(), messages, way)
    assert arrived == messages
    assert traffic.payload_bytes == sum(map(len, messages))
    assert 21 <= traffic.wire_bytes - traffic.payload_bytes < 80


@pytest.mark.parametrize("way", ["up", "down"])
def test_lost_messages_are_acknowledged_and_the_rest_arrive_in_order(through, way):
    arrived, _ = through(Faults(lost=0.5), way=way)
    assert 30 < len(arrived) < 70 and arrived == sorted(set(arrived) & set(MESSAGES))


def test_the_seed_decides_which_are_lost(through):
    first, again, other = (through(Faults(lost=0.5), seed=seed)[0] for seed in (1, 1, 2))
    assert first == again != other


def test_repeated_messages_arrive_twice(through):
    assert sorted(through(Faults(repeated=1))[0]) == sorted(MESSAGES * 2)


def test_reordered_messages_all_arrive_even_with_none_to_overtake_them(through):
    arrived, _ = through(Faults(reordered=1), MESSAGES[:5])
    assert arrived != MESSAGES[:5] == sorted(arrived)


def test_corrupted_message_differs_in_one_bit(through):
    for got, sent in zip(through(Faults(corrupted=1))[0], MESSAGES, strict=True):
        assert sum((a ^ b).bit_count() for a, b in zip(got, sent, strict=True)) == 1


@pytest.mark.parametrize("faults", [Faults(delay_s=0.2), Faults(bytes_per_s=100_000)])
def test_slow_link_never_delivers_early(broker, connect, faults):
    with FaultyLink(broker.url) as link:
        (sender, _), (_, inbox) = connect(link.url, "s"), connect(broker.url, "r", ["t"])
        link.faults = faults
        start = time.monotonic()
        sender.publish("t", bytes(20_000))
        assert inbox.get(timeout=30) == bytes(20_000)
        assert time.monotonic() - start >= 0.2


def test_cut_link_drops_its_clients_and_takes_none_until_restored(broker, connect):
    with FaultyLink(broker.url) as link:
        client, _ = connect(link.url, "a")
        link.cut()
        assert client.lost.wait(30)
        with pytest.raises(BrokerError):
            connect(link.url, "a")
        link.restore()
        client, _ = connect(link.url, "a")
        link.faults = Faults(cut_every_s=0.01, cut_for_s=600)
        assert client.lost.wait(30)
        link.faults = Faults()
        assert not connect(link.url, "a")[0].lost.is_set()


def test_client_learns_that_the_broker_is_gone(connect):
    with Broker() as broker, FaultyLink(broker.url) as link:
        client, _ = connect(link.url, "a")
        broker.kill()
        assert client.lost.wait(30)


def test_share_above_one_is_refused():
    with pytest.raises(EdgeflError, match="lost"):
        FaultyLink("mqtt://127.0.0.1", Faults(lost=10))
