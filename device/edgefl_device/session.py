"""A device's conversation with the gateway: the link, the greeting, and whole messages."""

import random
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import NamedTuple

from msgspec import structs

from edgefl.methods import KNOWN_CODECS
from edgefl.rounds.backoff import Backoff
from edgefl.rounds.participant import FIRST_ASK_S, LAST_ASK_S
from edgefl.transport.address import parse_address
from edgefl.transport.endpoint import Endpoint
from edgefl.transport.events import Events
from edgefl.transport.link import Connected, Link, Packet
from edgefl.transport.spool import Spool
from edgefl.transport.transfers import Inbox, Outbox
from edgefl.wire.chunks import MAX_MESSAGE_BYTES
from edgefl.wire.device_channel import DeviceChannel
from edgefl.wire.messages import PROTOCOL, Knock, Message, Refusal, Welcome
from edgefl.wire.topics import GATEWAY
from edgefl_device.store import SPOOL, Store
from edgefl_models.errors import EdgeflError


class Contact(NamedTuple):
    """The gateway can hear the device again. `fresh` if either of them has started anew."""

    fresh: bool


class Refused(EdgeflError):
    pass


class Session:
    def __init__(self, store: Store, events: Events, on_progress: Callable[[], None]) -> None:
        self.membership = membership = store.membership()
        self.first_serial: int | None = None
        self.compatible = True
        self.sent_packets = self.sent_bytes = 0
        invitation = membership.invitation
        self._store = store
        self._channel = DeviceChannel(invitation, membership.identity, membership.certificate)
        self._greeting = Backoff(FIRST_ASK_S, LAST_ASK_S, random.Random())
        self._greeted_at = -FIRST_ASK_S
        self._incarnation: bytes | None = None
        # The key is in the client's id, or two users of one token would keep cutting each other.
        self.link = Link(
            parse_address(invitation.broker, invitation.authority),
            f"{invitation.device}_{membership.identity.public.signing[:6].hex()}",
            self._channel.subscriptions,
            events.post,
        )
        self.endpoint = Endpoint(
            self._channel,
            Outbox(membership.identity.chunking),
            Inbox(Spool(store.folder / SPOOL), MAX_MESSAGE_BYTES),
            self._publish,
            lambda _: on_progress(),
        )

    def send(self, message: Message) -> None:
        """Before the first welcome nothing can be sealed. The rules will send it again."""
        if self._incarnation:
            self.endpoint.send(GATEWAY, message)

    def handle(self, event: Packet | Connected) -> Message | Contact | None:
        if isinstance(event, Connected):
            if not self._channel.needs_hello:
                return Contact(fresh=False)
            self._greeting.restart(time.monotonic(), after_s=0)
            return None
        match message := self.endpoint.receive(GATEWAY, event.payload):
            case Welcome():
                return self._on_welcome(message)
            case Refusal(reason=reason):
                if self.membership.certificate is None:
                    raise Refused(f"The gateway refuses to enrol this device: {reason}.")
            case Knock():
                return Contact(fresh=False)
            case None if self._channel.needs_hello:
                # The gateway may just have started. A flood still gets few hellos.
                self._greeting.hasten(self._greeted_at + FIRST_ASK_S / 2)
            case _:
                return message
        return None

    def on_tick(self, now: float) -> None:
        self._greeting.run_while(self._channel.needs_hello, now)
        if self._greeting.fires(now):
            self._greeted_at = now
            hello = self._channel.hello(KNOWN_CODECS, f"edgefl {version('edgefl')}")
            self.endpoint.send(GATEWAY, hello)

    def _on_welcome(self, welcome: Welcome) -> Contact:
        self.compatible = welcome.protocol == PROTOCOL
        known = self.membership
        membership = structs.replace(
            known, certificate=self._channel.certificate, offer=known.offer or welcome.offer
        )
        if membership != known:
            self._store.save_membership(membership)
            self.membership = membership
        fresh = self._incarnation != self._channel.incarnation
        if fresh:
            self._incarnation, self.first_serial = self._channel.incarnation, welcome.next_sequence
        return Contact(fresh)

    def _publish(self, recipient: str, packet: bytes) -> None:
        if self.link.publish(self._channel.topic_to(recipient), packet):
            self.sent_packets += 1
            self.sent_bytes += len(packet)
