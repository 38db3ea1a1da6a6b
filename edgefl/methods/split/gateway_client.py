"""A device's calls to the gateway, on one lane."""

from collections.abc import Callable, Iterable
from typing import cast

import msgspec
from msgspec.structs import replace

from edgefl.methods.split.records import Question, Response
from edgefl.transport.calls.caller import Failure
from edgefl.transport.calls.calling import Calling
from edgefl.transport.calls.frames import TO_CALLER
from edgefl.uplink.membership import Membership
from edgefl.wire import topics
from edgefl.wire.chunks import MAX_MESSAGE_BYTES
from edgefl.wire.device_channel import certified
from edgefl.wire.envelope import parse
from edgefl.wire.errors import Dropped
from edgefl.wire.keys import Identity, unpack
from edgefl.wire.messages import Message, Refusal, by_kind
from edgefl.wire.peer_channel import PeerChannel
from edgefl_models.errors import EdgeflError, Unavailable


class GatewayClient:
    """A device's connection for calls. What arrives on `topic` belongs to `receive`.

    It calls for the job with the package `package_hash`, which is by default the present one.
    """

    def __init__(
        self,
        membership: Membership,
        lane: str,
        patience_s: float,
        publish: Callable[[str, bytes], object],
        package_hash: bytes = b"",
    ) -> None:
        assert membership.offer
        fleet, name = membership.invitation.fleet, membership.invitation.device
        self.topic = topics.down(fleet, name, lane)
        self._membership, self._package = membership, package_hash or membership.offer.package
        self._channel = call_channel(fleet, name, membership.identity, self._package, TO_CALLER)
        self._refusal = ""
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
        self._certificate = membership.certificate
        self._channel.keys = {topics.GATEWAY: membership.certificate.keys}

    def call(self, request: bytes) -> bytes | Failure:
        """Raises Unavailable if the gateway turns the call down."""
        self._refusal = ""
        self._calling.start({topics.GATEWAY: request})
        outcome = self._calling.wait([topics.GATEWAY])[topics.GATEWAY]
        if self._refusal and isinstance(outcome, Failure):
            raise Unavailable(_refuses(self._refusal))
        return outcome

    def receive(self, packet: bytes) -> None:
        """Raises Dropped."""
        if (envelope := parse(packet)).header.kind != Refusal.wire_name:
            self._calling.receive(topics.GATEWAY, packet)
            return
        known = replace(self._membership, certificate=self._certificate)
        certificate = certified(envelope, known.invitation.root, known.certificate)
        refusal = cast(Refusal, envelope.read(Refusal, known.identity))
        self.trust(replace(known, certificate=certificate))  # the call's next try has the new keys
        if refusal.reason and refusal.challenge == job_mark(self._package):
            self._refusal = refusal.reason
            self._calling.give_up(topics.GATEWAY)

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
        raise (Unavailable if response.passing else EdgeflError)(_refuses(response.refusal))
    return response


def _refuses(cause: str) -> str:
    return f"The gateway refuses: {''.join(filter(str.isprintable, cause))}."


def job_mark(package_hash: bytes) -> bytes:
    return package_hash[:16]


def call_channel(
    fleet: str,
    name: str,
    identity: Identity,
    package_hash: bytes,
    accepted: Iterable[type[Message]],
) -> PeerChannel:
    """It needs no hello, so any of a device's processes can call while another one trains."""
    return PeerChannel(fleet, name, identity, job_mark(package_hash), by_kind(*accepted))
