"""A device's calls to the gateway, on one lane."""

from collections.abc import Callable

from edgefl.methods.split.channel import call_channel
from edgefl.transport.calls.caller import Failure
from edgefl.transport.calls.calling import Calling
from edgefl.transport.calls.frames import TO_CALLER
from edgefl.uplink.membership import Membership
from edgefl.wire import topics
from edgefl.wire.chunks import MAX_MESSAGE_BYTES


class GatewayClient:
    """`publish` takes a topic and a packet. What arrives on `topic` belongs to `receive`."""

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
