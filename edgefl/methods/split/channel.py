"""Seals the calls between a device and the gateway."""

from collections.abc import Iterable

from edgefl.wire.keys import Identity
from edgefl.wire.messages import Message
from edgefl.wire.peer_channel import PeerChannel


def call_channel(
    fleet: str,
    name: str,
    identity: Identity,
    package_hash: bytes,
    accepted: Iterable[type[Message]],
) -> PeerChannel:
    """It needs no hello, so any of a device's processes can call while another one trains."""
    kinds = {kind.__name__.lower(): kind for kind in accepted}
    return PeerChannel(fleet, name, identity, package_hash[:16], kinds)
