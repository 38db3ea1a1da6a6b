"""Seals and signs one message as one packet.

format (1 byte) | 0 | header length (2) | header | body | Ed25519 signature of all before (64)
"""

import enum
import struct
from typing import NamedTuple

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from edgefl.wire import sealing
from edgefl.wire.errors import Dropped
from edgefl.wire.keys import Identity, PublicKeys, Signed, mac, unpack, verify
from edgefl.wire.messages import Count, Message, Record, Text, Token

FORMAT = 1
MAX_PACKET_BYTES = 60 * 1024
MAX_BODY_BYTES = MAX_PACKET_BYTES - 2048

_PREFIX = bytes([FORMAT, 0])
_START = struct.Struct(">2sH")
_SIGNATURE_BYTES = 64
# Every broadcast has a key of its own, so one nonce is enough.
_NONCE = bytes(12)


class CipherSuite(enum.IntEnum):
    """How an envelope's body is encrypted."""

    SIGNED_ONLY = 0
    HPKE = 1
    FLEET_KEY = 2


class Header(Record, frozen=True):
    """The signed, unencrypted part of an envelope."""

    suite: CipherSuite
    fleet: Text
    sender: Text
    recipient: Text
    kind: Text
    incarnation: Token
    sequence: Count
    salt: Token = b""
    certificate: Signed | None = None


def _broadcast_cipher(fleet_key: bytes, header: Header) -> ChaCha20Poly1305:
    return ChaCha20Poly1305(mac(fleet_key, "broadcast", header.salt))


def seal(
    header: Header, message: Message, sender: Identity, key: PublicKeys | bytes = b""
) -> bytes:
    """`key` is the recipient's public keys or the fleet key, as the suite demands."""
    head = msgspec.msgpack.encode(header)
    body = msgspec.msgpack.encode(message)
    if isinstance(key, PublicKeys):
        try:
            body = sealing.encrypt(body, key, info=head)
        except ValueError as error:
            raise Dropped("misshapen", "nothing can be sealed to this key") from error
    elif header.suite is CipherSuite.FLEET_KEY:
        body = _broadcast_cipher(key, header).encrypt(_NONCE, body, head)
    content = _START.pack(_PREFIX, len(head)) + head + body
    return content + sender.sign("envelope", content)


class Envelope(NamedTuple):
    """A parsed packet. Nothing in it can be trusted until `verify` has passed."""

    header: Header
    head: bytes
    body: bytes
    packet: bytes

    def verify(self, sender: PublicKeys) -> None:
        content, signature = self.packet[:-_SIGNATURE_BYTES], self.packet[-_SIGNATURE_BYTES:]
        verify(sender.signing, "envelope", content, signature)

    def read(self, kind: type[Message], key: Identity | bytes = b"") -> Message:
        """`key` is the reader's identity or the fleet key, as the suite demands."""
        body = self.body
        try:
            if isinstance(key, Identity):
                body = sealing.decrypt(body, key, info=self.head)
            elif self.header.suite is CipherSuite.FLEET_KEY:
                body = _broadcast_cipher(key, self.header).decrypt(_NONCE, body, self.head)
        except (InvalidTag, ValueError):
            raise Dropped("forged", "it is sealed to another key") from None
        return unpack(body, kind)


def parse(packet: bytes) -> Envelope:
    if len(packet) < _START.size + _SIGNATURE_BYTES or not packet.startswith(_PREFIX):
        raise Dropped("misshapen", f"not an envelope of format {FORMAT}")
    body_start = _START.size + _START.unpack_from(packet)[1]
    head = packet[_START.size : body_start]
    return Envelope(unpack(head, Header), head, packet[body_start:-_SIGNATURE_BYTES], packet)
