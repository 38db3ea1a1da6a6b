"""Cuts a large message into chunks that a signed manifest vouches for.

format (1 byte) | 1 | transfer (16) | index (4) | ChaCha20-Poly1305 of the slice

The key is a MAC of the content under the sender's secret. Sending the same message again,
after a restart too, gives the same chunks, so a transfer resumes without a stored copy.
"""

import hashlib
import struct
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from edgefl.wire.envelope import FORMAT, MAX_BODY_BYTES, MAX_PACKET_BYTES
from edgefl.wire.errors import Dropped
from edgefl.wire.keys import mac
from edgefl.wire.messages import Manifest

_PREFIX = bytes([FORMAT, 1])
_START = struct.Struct(">2s16sI")
_TAG_BYTES = 16
_HASH_BYTES = 16

SLICE_BYTES = MAX_PACKET_BYTES - _START.size - _TAG_BYTES
# As many chunks as one manifest can list.
MAX_MESSAGE_BYTES = (MAX_BODY_BYTES - 128) // _HASH_BYTES * SLICE_BYTES


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:_HASH_BYTES]


def _nonce(index: int) -> bytes:
    return index.to_bytes(12, "big")


def transfer_of(manifest: Manifest) -> bytes:
    return _digest(manifest.key)


def chunk_count(size: int) -> int:
    return -(-size // SLICE_BYTES)


def is_chunk(packet: bytes) -> bool:
    return packet.startswith(_PREFIX) and len(packet) > _START.size


def address_of(chunk: bytes) -> tuple[bytes, int]:
    """The transfer and index that a chunk claims."""
    return _START.unpack_from(chunk)[1:]


def chunk_bytes(manifest: Manifest, index: int) -> int:
    return min(SLICE_BYTES, manifest.size - index * SLICE_BYTES) + _START.size + _TAG_BYTES


def is_listed(manifest: Manifest, index: int, chunk: bytes) -> bool:
    return manifest.hashes[index * _HASH_BYTES : (index + 1) * _HASH_BYTES] == _digest(chunk)


def check_manifest(manifest: Manifest, max_bytes: int) -> None:
    if manifest.size > max_bytes:
        raise Dropped("oversized", f"{manifest.size:,} bytes, where the limit is {max_bytes:,}")
    if not manifest.size or len(manifest.hashes) != chunk_count(manifest.size) * _HASH_BYTES:
        raise Dropped("misshapen", "the manifest's size and hashes disagree")


def open_chunk(manifest: Manifest, index: int, chunk: bytes) -> bytes:
    try:
        return ChaCha20Poly1305(manifest.key).decrypt(_nonce(index), chunk[_START.size :], None)
    except InvalidTag:
        raise Dropped("forged", "a chunk does not open with its manifest's key") from None


class Parcel(NamedTuple):
    """A large message, ready to give any of its chunks."""

    key: bytes
    content: bytes

    @classmethod
    def wrap(cls, content: bytes, secret: bytes) -> "Parcel":
        return cls(mac(secret, "chunks", hashlib.sha256(content).digest()), content)

    def chunk(self, index: int) -> bytes:
        part = self.content[index * SLICE_BYTES : (index + 1) * SLICE_BYTES]
        sealed = ChaCha20Poly1305(self.key).encrypt(_nonce(index), part, None)
        return _START.pack(_PREFIX, _digest(self.key), index) + sealed

    def manifest(self, kind: str, pushed: bool) -> Manifest:
        size = len(self.content)
        hashes = b"".join(_digest(self.chunk(index)) for index in range(chunk_count(size)))
        return Manifest(kind, size, self.key, hashes, pushed)
