"""One direction of one connection through a faulty link, and the MQTT framing that it needs."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from edgefl.harness.faults import Faults

PUBLISH = 3
DISCONNECT = 14

# A reordered message waits this long for another to overtake it.
HOLD_S = 0.2
MAX_QUEUED_BYTES = 1 << 22
_READ_BYTES = 1 << 16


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
    """An MQTT PUBLISH packet. `topic` includes its length, and `packet_id` is empty at QoS 0."""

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


@dataclass
class Traffic:
    """Counts of what entered a link in one direction, and of the faults that struck it.

    `wire_bytes` counts all of MQTT, but not TCP or TLS. `payload_bytes` counts the payloads of
    whole messages, lost ones too.
    """

    wire_bytes: int = 0
    payload_bytes: int = 0
    messages: int = 0
    lost: int = 0
    repeated: int = 0
    reordered: int = 0
    corrupted: int = 0


class Lane:
    """A one-way pipe for MQTT packets, which applies a link's faults."""

    def __init__(self, faults: Callable[[], Faults], traffic: Traffic, random: Random) -> None:
        self._faults = faults
        self._traffic = traffic
        self._random = random
        self._queue: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()
        self._queued_bytes = 0
        self._held: list[bytes] = []
        self._hold: asyncio.TimerHandle | None = None

    def send(self, packet: bytes) -> None:
        """An empty packet ends the lane."""
        self._queued_bytes += len(packet)
        self._queue.put_nowait((time.monotonic() + self._faults().delay_s, packet))

    async def deliver(self, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while True:
                due, packet = await self._queue.get()
                await asyncio.sleep(due - time.monotonic())
                if not packet:
                    break
                writer.write(packet)
                await writer.drain()
                self._queued_bytes -= len(packet)
            writer.close()
            await writer.wait_closed()

    async def receive(self, reader: asyncio.StreamReader, back: "Lane") -> None:
        stream = bytearray()
        with suppress(OSError):
            while data := await self._read(reader):
                self._traffic.wire_bytes += len(data)
                stream += data
                while packet := take_packet(stream):
                    if packet_type(packet) == PUBLISH:
                        self._pass_on(Publish.parse(packet), back)
                        continue
                    if packet_type(packet) == DISCONNECT:
                        self._release()
                    self.send(packet)
        self._release()
        self.send(b"")

    async def _read(self, reader: asyncio.StreamReader) -> bytes:
        while self._queued_bytes > MAX_QUEUED_BYTES:
            await asyncio.sleep(0.005)
        rate = self._faults().bytes_per_s
        data = await reader.read(min(_READ_BYTES, rate // 20 + 1) if rate else _READ_BYTES)
        # The limit may have been set while this waited for data.
        if rate := self._faults().bytes_per_s:
            await asyncio.sleep(len(data) / rate)
        return data

    def _pass_on(self, message: Publish, back: "Lane") -> None:
        faults, traffic = self._faults(), self._traffic
        traffic.messages += 1
        traffic.payload_bytes += len(message.payload)
        # Always five draws, so that a message's fate does not depend on earlier ones'.
        lose, corrupt, repeat, reorder, place = (self._random.random() for _ in range(5))
        if lose < faults.lost and message.qos < 2:
            traffic.lost += 1
            if message.qos:
                back.send(message.acknowledgement())
            return
        if corrupt < faults.corrupted and message.payload:
            traffic.corrupted += 1
            byte, bit = divmod(int(place * 8 * len(message.payload)), 8)
            payload = bytearray(message.payload)
            payload[byte] ^= 1 << bit
            message = message._replace(payload=bytes(payload))
        packets = [message.encode()]
        if repeat < faults.repeated:
            traffic.repeated += 1
            # At QoS 0 the copy brings no second acknowledgement.
            packets.append(message.at_qos_0().encode())
        if reorder < faults.reordered and not self._held:
            traffic.reordered += 1
            self._held = packets
            self._hold = asyncio.get_running_loop().call_later(HOLD_S, self._release)
            return
        self.send(b"".join(packets))
        self._release()

    def _release(self) -> None:
        if self._hold:
            self._hold.cancel()
            self.send(b"".join(self._held))
        self._held, self._hold = [], None
