"""As much of MQTT's framing as a proxy needs."""

from typing import NamedTuple

PUBLISH = 3
DISCONNECT = 14


def packet_type(packet: bytes) -> int:
    return packet[0] >> 4


def _body(stream: bytes | bytearray) -> slice | None:
    """Where the first packet's body lies, once its length has arrived."""
    length = 0
    for index, byte in enumerate(stream[1:5]):
        length |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return slice(index + 2, index + 2 + length)
    if len(stream) >= 5:
        raise ConnectionError("not an MQTT packet")
    return None


def take_packet(stream: bytearray) -> bytes | None:
    """Removes the first packet from the stream, if it is whole."""
    body = _body(stream)
    if body is None or len(stream) < body.stop:
        return None
    packet = bytes(stream[: body.stop])
    del stream[: body.stop]
    return packet


class Publish(NamedTuple):
    """`topic` includes its length, and `packet_id` is empty at QoS 0."""

    first_byte: int
    topic: bytes
    packet_id: bytes
    payload: bytes

    @classmethod
    def parse(cls, packet: bytes) -> "Publish":
        body = packet[_body(packet) or slice(0)]
        topic_end = 2 + int.from_bytes(body[:2], "big")
        id_end = topic_end + (2 if packet[0] & 0b110 else 0)
        return cls(packet[0], body[:topic_end], body[topic_end:id_end], body[id_end:])

    @property
    def qos(self) -> int:
        return self.first_byte >> 1 & 3

    def acknowledgement(self) -> bytes:
        return b"\x40\x02" + self.packet_id

    def at_qos_0(self) -> "Publish":
        return self._replace(first_byte=self.first_byte & 0xF1, packet_id=b"")

    def encode(self) -> bytes:
        body = self.topic + self.packet_id + self.payload
        header, length = bytearray([self.first_byte]), len(body)
        while length >= 0x80:
            header.append(length & 0x7F | 0x80)
            length >>= 7
        return bytes([*header, length]) + body
