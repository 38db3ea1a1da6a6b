"""HPKE to one recipient: X25519, with ML-KEM-768 beside it if the recipient has such a key."""

import functools

from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PrivateKey, MLKEM768PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from edgefl.wire.keys import Identity, PublicKeys

_CLASSIC, _HYBRID = (
    hpke.Suite(kem, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)
    for kem in (hpke.KEM.X25519, hpke.KEM.MLKEM768_X25519)
)
_curve_key = functools.lru_cache(1024)(X25519PrivateKey.from_private_bytes)


def encrypt(plain: bytes, recipient: PublicKeys, info: bytes) -> bytes:
    curve = X25519PublicKey.from_public_bytes(recipient.sealing)
    if not recipient.lattice:
        return _CLASSIC.encrypt(plain, curve, info=info)
    lattice = MLKEM768PublicKey.from_public_bytes(recipient.lattice)
    return _HYBRID.encrypt(plain, hpke.MLKEM768X25519PublicKey(lattice, curve), info=info)


def decrypt(sealed: bytes, reader: Identity, info: bytes) -> bytes:
    curve = _curve_key(reader.sealing)
    if not reader.lattice:
        return _CLASSIC.decrypt(sealed, curve, info=info)
    lattice = MLKEM768PrivateKey.from_seed_bytes(reader.lattice)
    return _HYBRID.decrypt(sealed, hpke.MLKEM768X25519PrivateKey(lattice, curve), info=info)
