from types import SimpleNamespace

import pytest

from edgefl.transport.stalls import FORGOTTEN_AFTER_S
from edgefl.wire.messages import Fetch, Notice, Piece, Status, Update, Verdict, Version
from edgefl.wire.topics import GATEWAY
from wire_pair import NAME, Pair

VERSION = Version(1, bytes(32))


@pytest.fixture
def pair(tmp_path, monkeypatch):
    pair = Pair(tmp_path, post_quantum=False)
    pair.now = 0.0
    monkeypatch.setattr(
        "edgefl.transport.endpoint.time", SimpleNamespace(monotonic=lambda: pair.now)
    )
    return pair


def small_only(packet):
    return len(packet) <= 4096


def stalled(pair):
    return set(pair.device.stalled(pair.now)), set(pair.gateway.stalled(pair.now))


@pytest.mark.parametrize("size", [5000, 300_000])
def test_download_that_a_broker_drops_is_stalled_on_both_sides_until_it_arrives(pair, size):
    def fetch(*carries):
        pair.now += 15
        pair.device.send(GATEWAY, Fetch(0))
        pair.pump()
        pair.gateway.send(NAME, Piece(0, bytes(size)))
        return pair.pump(*carries)

    assert not fetch(small_only) and stalled(pair) == (set(), set())
    assert not any(fetch(small_only) for _ in range(3))
    assert "from the gateway makes no progress" in pair.device.stalled(pair.now)[GATEWAY]
    assert "to this device makes no progress" in pair.gateway.stalled(pair.now)[NAME]
    assert not pair.gateway.stalled(pair.now + FORGOTTEN_AFTER_S)
    assert fetch()
    pair.device.send(GATEWAY, Status("idle", version=VERSION))
    assert pair.pump() and stalled(pair) == (set(), set())


@pytest.mark.parametrize(("size", "seen_by_gateway"), [(5000, set()), (300_000, {NAME})])
def test_dropped_update_is_stalled_until_its_verdict(pair, size, seen_by_gateway):
    update = Update(b"id", VERSION, 1, None, bytes(size))
    for pair.now in (0, 15, 30, 45):
        pair.device.send(GATEWAY, update)
        assert not pair.pump(small_only)
    assert stalled(pair) == ({GATEWAY}, seen_by_gateway)
    pair.device.send(GATEWAY, update)
    pair.gateway.send(NAME, Notice(1, 1, False, VERSION, None, None, Verdict(b"id", "held")))
    assert update in pair.pump()
    pair.gateway.send(NAME, Notice(2, 1, False, VERSION, None, None, Verdict(b"id", "held")))
    assert pair.pump() and stalled(pair) == (set(), set())


def test_slow_transfer_is_not_stalled(pair):
    def slowly(packet):
        pair.now += 60
        assert stalled(pair) == (set(), set())
        return True

    pair.device.send(GATEWAY, Update(b"id", VERSION, 1, None, bytes(1_500_000)))
    assert pair.pump(slowly)
