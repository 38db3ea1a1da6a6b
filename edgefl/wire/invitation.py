"""The token that lets one device enrol."""

import base64
import zlib

import msgspec

from edgefl.wire.keys import Key, PublicKeys, mac
from edgefl.wire.messages import Record
from edgefl_models.errors import EdgeflError

_PREFIX = "edgefl1"
MAX_TOKEN_BYTES = 2**20


class Invitation(Record, frozen=True):
    """What a token holds.

    `enrolment` is the URL of a listener where a device gets its certificate for `broker`.
    """

    fleet: str
    device: str
    broker: str
    root: Key
    secret: Key
    authority: str = ""
    enrolment: str = ""
    post_quantum: bool = False


def enrolment_proof(secret: bytes, keys: PublicKeys) -> bytes:
    """Binds a device's keys to its invitation, whose secret never travels."""
    return mac(secret, "enrolment", keys.signing + keys.sealing + keys.lattice)


def _checksum(body: str) -> str:
    return f"{zlib.crc32(body.encode(errors='replace')):08x}"


def write_token(invitation: Invitation) -> str:
    body = base64.urlsafe_b64encode(msgspec.msgpack.encode(invitation)).decode().rstrip("=")
    return f"{_PREFIX}.{body}.{_checksum(body)}"


def read_token(token: str) -> Invitation:
    prefix, _, rest = "".join(token.split()).partition(".")
    body, _, checksum = rest.partition(".")
    if prefix != _PREFIX:
        raise EdgeflError(
            f'This is not a token that this edgefl reads: those start with "{_PREFIX}.". '
            "Make one with `edgefl gateway invite`."
        )
    damaged = "The token is cut short or altered. Copy the whole line that `invite` printed."
    if checksum != _checksum(body):
        raise EdgeflError(damaged)
    try:
        return msgspec.msgpack.decode(base64.urlsafe_b64decode(body + "=="), type=Invitation)
    except (ValueError, msgspec.DecodeError) as error:
        raise EdgeflError(damaged) from error
