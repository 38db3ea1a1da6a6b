"""A device's ways to the broker, and the certificate that it shows there."""

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from edgefl.transport.address import Address, parse_address
from edgefl.transport.link import Route
from edgefl.uplink.membership import Home, Membership
from edgefl.wire import topics
from edgefl.wire.keys import Identity, mac
from edgefl_models.files import write_file

TLS_FILE = "tls.pem"


def tls_key(identity: Identity) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(mac(identity.chunking, "tls", b""))


def save_certificate(store: Home, identity: Identity, certificate: str) -> None:
    key = tls_key(identity).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    write_file(store.folder / TLS_FILE, certificate.encode() + key)


class Routes:
    """Where the gateway issues certificates, a device that is shut out asks for a new one."""

    def __init__(self, store: Home, membership: Membership) -> None:
        invitation, self._file = membership.invitation, store.folder / TLS_FILE
        fleet, name = invitation.fleet, invitation.device
        certificate, key = (
            (str(self._file), "") if invitation.enrolment else membership.client_files
        )
        address = parse_address(invitation.broker, invitation.authority)
        self.main = Route(
            address._replace(certificate=certificate, key=key),
            [topics.down(fleet, name), topics.down(fleet, topics.EVERYONE)],
        )
        self.enrolment = None
        if invitation.enrolment:
            self.enrolment = Route(
                parse_address(invitation.enrolment, invitation.authority),
                [topics.down(fleet, name, topics.ENROLMENT)],
                topics.ENROLMENT,
            )

    def __call__(self, failed: Route | None) -> Route:
        if self.enrolment and (failed == self.main or not self._file.exists()):
            return self.enrolment
        return self.main


def broker_address(store: Home) -> Address:
    """The one that the device would try first."""
    return Routes(store, store.membership())(None).address
