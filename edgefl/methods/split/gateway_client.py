"""A device's calls to the gateway, on one lane."""

from collections.abc import Callable, Iterable

import msgspec

from edgefl.methods.split.records import Question, Response
from edgefl.transport.calls.caller import Failure
from edgefl.transport.calls.calling import Calling
from edgefl.transport.calls.frames import TO_CALLER
from edgefl.uplink.membership import Membership
from edgefl.wire import topics
from edgefl.wire.chunks import MAX_MESSAGE_BYTES
from edgefl.wire.errors import Dropped
from edgefl.wire.keys import Identity, unpack
from edgefl.wire.messages import Message, by_kind
from edgefl.wire.peer_channel import PeerChannel
from edgefl_models.errors import EdgeflError, Unavailable


class GatewayClient:
    """A device's connection for calls. What arrives on `topic` belongs to `receive`."""

    def __init__(
        self,
        membership: Membership,
        lane: str,
        patience_s: float,
        publish: Callable[[str, bytes], object],
    ) -> None:
        assert membership.offer
        fleet, name = membership.invitation.fleet, membership.invitation.device
        self.topic = topics.down(fleet, name, lane)
        self._channel = call_channel(
            fleet, name, membership.identity, membership.offer.package, TO_CALLER
        )
        self.trust(membership)

        def send(_: str, packet: bytes) -> None:
            publish(topics.up(fleet, name, lane), packet)

        self._calling = Calling(
            self._channel,
            send,
            lambda caller, request: b"",
            max_bytes=MAX_MESSAGE_BYTES,
            patience_s=patience_s,
            workers=0,
        )

    def trust(self, membership: Membership) -> None:
        """The gateway's keys may have changed since."""
        assert membership.certificate
        self._channel.keys = {topics.GATEWAY: membership.certificate.keys}

    def call(self, request: bytes) -> bytes | Failure:
        self._calling.start({topics.GATEWAY: request})
        return self._calling.wait([topics.GATEWAY])[topics.GATEWAY]

    def receive(self, packet: bytes) -> None:
        """Raises Dropped."""
        self._calling.receive(topics.GATEWAY, packet)

    def close(self) -> None:
        self._calling.close()


# Makes one call to the gateway, and returns when it has ended.
Call = Callable[[bytes], bytes | Failure]


class Forgotten(Unavailable):
    """The gateway is there, but no longer knows this caller."""


def ask(call: Call, question: Question) -> Response:
    """Raises Unavailable if asking again may help, and otherwise EdgeflError."""
    outcome = call(msgspec.msgpack.encode(question))
    if isinstance(outcome, Failure):
        kind = Forgotten if outcome is Failure.FORGOTTEN else Unavailable
        raise kind(f"The gateway runs a part of this model, and {outcome.value}.")
    try:
        response = unpack(outcome, Response)
    except Dropped as why:
        raise EdgeflError(f"The gateway's response is unusable: {why}.") from why
    if response.refusal:
        cause = "".join(filter(str.isprintable, response.refusal))
        raise (Unavailable if response.passing else EdgeflError)(f"The gateway refuses: {cause}.")
    return response


def call_channel(
    fleet: str,
    name: str,
    identity: Identity,
    package_hash: bytes,
    accepted: Iterable[type[Message]],
) -> PeerChannel:
    """It needs no hello, so any of a device's processes can call while another one trains."""
    return PeerChannel(fleet, name, identity, package_hash[:16], by_kind(*accepted))
