"""Keys and masks made from 16-byte secrets, and masked vectors as bytes.

Sums wrap at 2**32. A vector travels in its low bits, except its last value, which keeps all 32.
"""

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from edgefl.privacy.secure_aggregation.records import Refused

Vector = NDArray[np.uint32]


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


def mask(secret: bytes, length: int) -> Vector:
    stream = Cipher(ChaCha20(derive(secret, "mask"), bytes(16)), None).encryptor()
    return np.frombuffer(stream.update(bytes(4 * length)), "<u4")


def pair_mask(own: X25519PrivateKey, other: bytes, length: int, *, lower: bool) -> Vector:
    """The pair's lower place adds what its higher place subtracts."""
    values = mask(agree(own, other), length)
    return values if lower else -values


def bits_for(largest_sum: int) -> int:
    return largest_sum.bit_length() + 1


def write_vector(vector: Vector, bits: int) -> bytes:
    planes = (np.packbits(vector[:-1] & np.uint32(1 << bit) != 0) for bit in range(bits))
    return b"".join([*(plane.tobytes() for plane in planes), vector[-1:].astype("<u4").tobytes()])


def read_vector(content: bytes, length: int, bits: int) -> Vector:
    if len(content) != bits * -(-(length - 1) // 8) + 4:
        raise Refused("the masked update has the wrong length")
    vector = np.zeros(length, np.uint32)
    for bit, plane in enumerate(np.frombuffer(content[:-4], np.uint8).reshape(bits, -1)):
        vector[:-1] |= np.unpackbits(plane, count=length - 1).astype(np.uint32) << np.uint32(bit)
    vector[-1] = int.from_bytes(content[-4:], "little")
    return vector


def signed(vector: Vector, bits: int) -> NDArray[np.int32]:
    spare = 32 - bits
    values = (vector << np.uint32(spare)).view(np.int32) >> np.int32(spare)
    values[-1] = vector.view(np.int32)[-1]
    return values


LARGEST_LOSS = 128


def _units(size: int) -> int:
    return (2**31 - 1) // (LARGEST_LOSS * size)


def whole_loss(loss: float, size: int) -> int:
    return round(max(-LARGEST_LOSS, min(LARGEST_LOSS, loss)) * _units(size))


def mean_loss(total: int, count: int, size: int) -> float:
    return total / (_units(size) * count)
