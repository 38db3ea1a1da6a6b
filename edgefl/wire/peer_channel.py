"""Seals messages from one device to another. The gateway holds no key that opens them."""

from collections.abc import Mapping

from edgefl.wire.envelope import CipherSuite, Header, parse, seal
from edgefl.wire.errors import Dropped
from edgefl.wire.keys import Identity, PublicKeys
from edgefl.wire.messages import Message


class PeerChannel:
    """A sealed channel for calls.

    `keys` are from the gateway's newest word. `job` tells this job's messages from another's. It
    keeps no replay window: the `kinds` of message must be safe to repeat, as a call's are.
    """

    def __init__(
        self,
        fleet: str,
        name: str,
        identity: Identity,
        job: bytes,
        kinds: Mapping[str, type[Message]],
    ) -> None:
        self.keys: Mapping[str, PublicKeys] = {}
        self._fleet, self._name, self._identity = fleet, name, identity
        self._job, self._kinds = job, kinds

    def seal(self, recipient: str, message: Message) -> bytes:
        address = self._fleet, self._name, recipient, message.wire_name
        header = Header(CipherSuite.HPKE, *address, self._job, 0)
        return seal(header, message, self._identity, self._keys_of(recipient))

    def open(self, sender: str, packet: bytes) -> Message:
        envelope = parse(packet)
        header = envelope.header
        if (header.fleet, header.sender, header.recipient) != (self._fleet, sender, self._name):
            raise Dropped("forged", "its header and its topic disagree")
        if header.kind not in self._kinds or header.suite is not CipherSuite.HPKE:
            raise Dropped("misshapen", f"devices send each other no {header.kind!r} in this form")
        envelope.verify(self._keys_of(sender))
        if header.incarnation != self._job:
            raise Dropped("stale", "it is for another job")
        return envelope.read(self._kinds[header.kind], self._identity)

    def _keys_of(self, device: str) -> PublicKeys:
        if (keys := self.keys.get(device)) is None:
            raise Dropped("unknown", "the gateway has not named this device as a peer")
        return keys
