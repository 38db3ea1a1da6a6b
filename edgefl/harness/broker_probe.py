"""Two clients that send numbered messages through a broker, to see which arrive."""

import queue
import secrets
import time
from collections.abc import Callable, Sequence

from edgefl.transport.address import Address
from edgefl.transport.connection import Connection

_NUMBER_BYTES = 4
# Time allowed for a payload, on top of the timeout: a slow cellular link, there and back.
_SLOWEST_BYTES_PER_S = 5000
_MARKERS = 3


class BrokerProbe:
    """Its sessions are clean and it retains nothing, so closing it leaves no trace."""

    def __init__(self, address: Address, timeout_s: float) -> None:
        self.fleet = f"check-{secrets.token_hex(4)}"
        self.topics = [
            f"edgefl/{self.fleet}/{kind}/m" for kind in ("up/a", "down/a", "all", "peer/a/b")
        ]
        self._address = address
        self._timeout_s = timeout_s
        self._arrivals: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._count = 0
        self._clients: list[Connection] = []

    @property
    def is_cut(self) -> bool:
        return any(client.lost.is_set() for client in self._clients)

    def connect(self) -> None:
        self.close()
        filters = [topic.removesuffix("m") + "#" for topic in self.topics]
        for role, subscriptions in (("s", []), ("r", filters)):
            name = f"{self.fleet}-{role}"
            self._clients.append(Connection(self._address, name, subscriptions, self._on_packet))

    def close(self) -> None:
        while self._clients:
            self._clients.pop().close()

    def carry(self, sizes: Sequence[int], topics: Sequence[str] = ()) -> list[bool]:
        """Sends a message of each size at once, and says which arrived unchanged.

        Small markers follow them. A broker keeps order, so a marker's arrival ends the wait.
        """
        if self.is_cut:
            self.connect()
        pairs = zip(topics or self.topics[:1] * len(sizes), sizes, strict=True)
        sent = [self._send(topic, size) for topic, size in pairs]
        missing = set(sent)
        markers: set[bytes] = set()

        def ended(payload: bytes) -> bool:
            missing.discard(payload)
            return not missing or payload in markers

        # Markers go only after a pause, as a full queue would drop them too.
        wait_s = self._timeout_s + sum(sizes) / _SLOWEST_BYTES_PER_S
        for pause_s in (0.05, self._timeout_s / _MARKERS, self._timeout_s / _MARKERS, wait_s):
            if self._wait(ended, pause_s):
                break
            if len(markers) < _MARKERS:
                markers.add(self._send(self.topics[0], 0))
        if missing:
            # Order holds only within a topic.
            self._wait(lambda payload: ended(payload) and not missing, self._timeout_s / 50)
        return [payload not in missing for payload in sent]

    def _on_packet(self, topic: str, payload: bytes) -> None:
        self._arrivals.put(payload)

    def _send(self, topic: str, size: int) -> bytes:
        self._count += 1
        filling = secrets.token_bytes(max(0, size - _NUMBER_BYTES))
        payload = self._count.to_bytes(_NUMBER_BYTES, "big") + filling
        self._clients[0].publish(topic, payload)
        return payload

    def _wait(self, ended: Callable[[bytes], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            try:
                if ended(self._arrivals.get(timeout=0.01)):
                    return True
            except queue.Empty:
                if self.is_cut:
                    return True
        return False
