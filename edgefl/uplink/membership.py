"""What a party keeps of its place in a fleet."""

from pathlib import Path
from typing import Protocol

from msgspec import Struct

from edgefl.wire.invitation import Invitation
from edgefl.wire.keys import Certificate, Identity
from edgefl.wire.messages import Offer


class Membership(Struct, frozen=True):
    """A party's invitation, keys and job.

    `client_files` are the owner's certificate and key. The rest comes with a welcome.
    """

    invitation: Invitation
    identity: Identity
    client_files: tuple[str, str] = ("", "")
    certificate: Certificate | None = None
    tls_expires: int = 0
    offer: Offer | None = None
    earlier: "Membership | None" = None  # put back if the gateway refuses a new token


class Home(Protocol):
    """A folder that keeps a membership."""

    folder: Path

    def membership(self) -> Membership: ...
    def save_membership(self, membership: Membership) -> None: ...
