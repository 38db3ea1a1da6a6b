import pytest

from edgefl.transport.calls.frames import FRAMES, SLICE_BYTES, Request
from edgefl.wire.envelope import MAX_PACKET_BYTES, parse
from edgefl.wire.errors import Dropped
from edgefl.wire.keys import Identity
from edgefl.wire.peer_channel import PeerChannel

NAMES = A, B, C = "a" * 63, "b" * 63, "c"
IDENTITIES = {name: Identity.generate(post_quantum=True) for name in NAMES}
FRAME = Request(bytes(16), 2**62, 2**62, 2**62, b"s" * SLICE_BYTES)


def channel(name, identity=None, job=bytes(16)):
    made = PeerChannel("fleet-00000000", name, identity or IDENTITIES[name], job, FRAMES)
    made.keys = {name: each.public for name, each in IDENTITIES.items()}
    return made


def test_the_largest_part_fits_a_packet_and_only_its_recipient_reads_it():
    packet = channel(A).seal(B, FRAME)
    assert channel(B).open(A, packet) == FRAME
    assert len(packet) <= MAX_PACKET_BYTES
    assert b"s" * 16 not in packet
    with pytest.raises(Dropped, match="another key"):
        parse(packet).read(Request, IDENTITIES[C])


def test_a_packet_from_an_impostor_another_job_or_a_revoked_device_is_dropped():
    for sender, cause in [(channel(A, IDENTITIES[C]), "signature"), (channel(A, job=b"2"), "job")]:
        with pytest.raises(Dropped, match=cause):
            channel(B).open(A, sender.seal(B, FRAME))
    with pytest.raises(Dropped, match="disagree"):
        channel(B).open(C, channel(A).seal(B, FRAME))
    del (reader := channel(B)).keys[A]
    with pytest.raises(Dropped, match="has not named"):
        reader.open(A, channel(A).seal(B, FRAME))
