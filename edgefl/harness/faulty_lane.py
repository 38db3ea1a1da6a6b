"""One direction of one connection through a faulty link."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from random import Random

from edgefl.harness.faults import Faults
from edgefl.harness.mqtt_packets import DISCONNECT, PUBLISH, Publish, packet_type, take_packet

# A reordered message waits this long for another to overtake it.
HOLD_S = 0.2
MAX_QUEUED_BYTES = 1 << 22
_READ_BYTES = 1 << 16


@dataclass
class Traffic:
    """What entered a link in one direction, and what befell its messages.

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
