import random

import pytest

from edgefl.transport.address import parse_address
from edgefl.wire import chunks
from edgefl.wire.envelope import MAX_BODY_BYTES
from edgefl.wire.messages import Manifest, Piece, Receipt, Update, Version
from edgefl.wire.topics import EVERYONE, GATEWAY
from edgefl_models.errors import EdgeflError
from wire_pair import MAX_BYTES, NAME, Pair


def update_of(size):
    return Update(b"id", Version(1, bytes(32)), 10, 0.5, random.Random(size).randbytes(size))


@pytest.fixture(params=["classic", "post-quantum"])
def pair(tmp_path, request):
    return Pair(tmp_path, post_quantum=request.param == "post-quantum")


@pytest.mark.parametrize(
    "size", [0, *range(MAX_BODY_BYTES - 58, MAX_BODY_BYTES - 50), 61_440, 122_750, 1_000_000]
)
def test_a_message_of_any_size_arrives_in_packets_of_60_kib(pair, size):
    sizes = []
    pair.device.send(GATEWAY, update_of(size))
    assert pair.pump(lambda packet: sizes.append(len(packet)) or True) == [update_of(size)]
    assert max(sizes) <= 60 * 1024
    assert not list((pair.folder / "gateway").iterdir())


@pytest.mark.parametrize("seed", range(5))
def test_only_lost_chunks_travel_again(pair, seed):
    draw, delivered, arrived = random.Random(seed), [], []

    def lossy(packet):
        if draw.random() < 0.3:
            return False
        delivered.append(packet)
        return True

    while not arrived:
        pair.device.send(GATEWAY, update_of(1_000_000))
        arrived = pair.pump(lossy)
    assert arrived == [update_of(1_000_000)]
    assert sum(map(chunks.is_chunk, delivered)) == 17


def test_a_transfer_resumes_after_both_sides_restart(pair):
    seen = []
    pair.device.send(GATEWAY, update_of(1_000_000))
    assert not pair.pump(lambda packet: len(seen) < 15 and not seen.append(packet))
    pair.start_gateway()
    pair.start_device()
    pair.greet()
    pair.device.send(GATEWAY, update_of(1_000_000))
    assert pair.pump(lambda packet: not seen.append(packet)) == [update_of(1_000_000)]
    assert sum(map(chunks.is_chunk, seen)) == 17


def test_an_altered_chunk_of_a_broadcast_costs_only_itself(pair):
    piece = Piece(0, bytes(200_000))
    pair.gateway.send(EVERYONE, piece)
    pair.down[2] = pair.down[2][:-1] + bytes([pair.down[2][-1] ^ 1])
    seen = []
    assert pair.pump(lambda packet: not seen.append(packet)) == [piece]
    assert sum(map(chunks.is_chunk, seen)) == 4 + 1
    assert pair.device.dropped == {"forged": 1}


def test_an_oversized_message_is_refused_before_any_of_it_travels(pair):
    seen = []
    pair.device.send(GATEWAY, update_of(MAX_BYTES))
    assert pair.pump(lambda packet: not seen.append(packet)) == []
    assert len(seen) == 1 and pair.gateway.dropped == {"oversized": 1}


def test_made_up_manifests_receipts_and_chunks_from_a_member_change_nothing(pair):
    draw = random.Random(0)
    for _ in range(500):
        size = draw.choice([0, 1, 70_000, MAX_BYTES, 2**62])
        hashes = draw.randbytes(draw.choice([0, 16, 32, 16 * chunks.chunk_count(MAX_BYTES)]))
        kind = draw.choice(["update", "steps", "hello", "../x"])
        manifest = Manifest(kind, size, draw.randbytes(32), hashes, draw.random() < 0.5)
        pair.device.send(GATEWAY, manifest)
        pair.device.send(GATEWAY, Receipt(draw.randbytes(16), 1, (draw.getrandbits(62),)))
        index = draw.choice([0, 1, 2**32 - 1]).to_bytes(4, "big")
        pair.up.append(b"\1\1" + chunks.transfer_of(manifest) + index + draw.randbytes(40))
        assert pair.pump() == []
    assert not list((pair.folder / "gateway").iterdir())
    pair.device.send(GATEWAY, update_of(200_000))
    assert pair.pump() == [update_of(200_000)]


def test_a_chunk_cannot_be_sent_in_another_devices_name(pair):
    pair.device.send(GATEWAY, update_of(100_000))
    pair.gateway.receive(NAME, pair.up.pop())
    pair.device.receive(GATEWAY, pair.down.pop())
    assert [pair.gateway.receive("other", chunk) for chunk in pair.up[:2]] == [None, None]
    assert pair.pump() == [update_of(100_000)]


@pytest.mark.parametrize(
    "url", ["localhost", "http://a:1", "mqtt://", "mqtt://a:x", "mqtt://a:99999", "mqtt://u:pw@a/b"]
)
def test_a_bad_broker_address_is_explained_without_its_password(url):
    with pytest.raises(EdgeflError, match="not a broker address") as error:
        parse_address(url)
    assert "pw" not in str(error.value)
