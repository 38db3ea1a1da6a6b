"""Keeps a party on the broker for as long as it runs."""

import logging
import random
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from edgefl.transport.address import Address
from edgefl.transport.connection import BrokerError, Connection

log = logging.getLogger(__name__)

FIRST_RETRY_S = 0.25
LAST_RETRY_S = 60.0


class Packet(NamedTuple):
    topic: str
    payload: bytes


class Connected(NamedTuple):
    pass


class Link:
    """Reconnects with a jittered back-off. What is published while it is down is discarded."""

    def __init__(
        self,
        address: Address,
        client_id: str,
        subscriptions: Sequence[str],
        post: Callable[[Packet | Connected], None],
    ) -> None:
        self.problem = ""
        self._address = address
        self._client_id = client_id
        self._subscriptions = subscriptions
        self._post = post
        self._connection: Connection | None = None
        self._closing = threading.Event()

    def __enter__(self) -> "Link":
        threading.Thread(target=self._stay_connected, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        if connection := self._connection:
            connection.close(flush_s=2.0)

    def publish(self, topic: str, packet: bytes) -> bool:
        if connection := self._connection:
            connection.publish(topic, packet)
        return connection is not None

    def _stay_connected(self) -> None:
        delay = FIRST_RETRY_S
        while not self._closing.is_set():
            started = time.monotonic()
            self._hold_connection()
            # A broker that accepts and then cuts at once must not be hammered.
            lasted = time.monotonic() - started > LAST_RETRY_S / 20 and not self.problem
            delay = FIRST_RETRY_S if lasted else min(delay * 1.5, LAST_RETRY_S)
            self._closing.wait(random.uniform(delay / 2, delay))

    def _hold_connection(self) -> None:
        try:
            connection = Connection(
                self._address,
                self._client_id,
                self._subscriptions,
                lambda topic, payload: self._post(Packet(topic, payload)),
            )
        except BrokerError as error:
            if self.problem != str(error):
                log.warning("%s Trying again until it works.", error)
            self.problem = str(error)
            return
        self._connection, self.problem = connection, ""
        log.info("connected to %s", self._address)
        self._post(Connected())
        if not self._closing.is_set():
            connection.lost.wait()
        self._connection = None
        connection.close()
        if not self._closing.is_set():
            log.warning("lost the connection to %s", self._address)
