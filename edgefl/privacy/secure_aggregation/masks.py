"""Keys and masks made from 16-byte secrets."""

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from edgefl.codecs.ring import Numbers
from edgefl.privacy.secure_aggregation.records import Refused


def derive(secret: bytes, purpose: str) -> bytes:
    return HKDF(SHA256(), 32, salt=None, info=f"edgefl sum {purpose}".encode()).derive(secret)


def private_key(secret: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(derive(secret, "key"))


def public_bytes(key: X25519PrivateKey) -> bytes:
    return key.public_key().public_bytes_raw()


def agree(own: X25519PrivateKey, other: bytes) -> bytes:
    try:
        return own.exchange(X25519PublicKey.from_public_bytes(other))
    except ValueError as error:
        raise Refused("a key is unusable") from error


def mask(secret: bytes, length: int) -> Numbers:
    stream = Cipher(ChaCha20(derive(secret, "mask"), bytes(16)), None).encryptor()
    return np.frombuffer(stream.update(bytes(4 * length)), "<u4")


def pair_mask(
    own: X25519PrivateKey, other: bytes, terms: bytes, length: int, *, lower: bool
) -> Numbers:
    """The pair's lower place adds what its higher place subtracts, if both had the same terms."""
    values = mask(agree(own, other) + terms, length)
    return values if lower else -values
