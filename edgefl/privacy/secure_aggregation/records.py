"""What the gateway asks in each phase of an attempt at a sum, and what a device answers.

A place is a device's number in the attempt's ring. A set of places travels as a bitmap.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from edgefl.wire.keys import Key, Signed, unpack

MAX_PLACES = 100_000
MAX_WEIGHT = 16
SECRET_BYTES = 16

Attempt = Annotated[bytes, Meta(min_length=16, max_length=16)]
Secret = Annotated[bytes, Meta(min_length=SECRET_BYTES, max_length=SECRET_BYTES)]
Place = Annotated[int, Meta(ge=0, lt=MAX_PLACES)]
Bitmap = Annotated[bytes, Meta(max_length=MAX_PLACES // 8)]
Signature = Annotated[bytes, Meta(max_length=64)]
SealedShares = Annotated[bytes, Meta(min_length=48, max_length=48)]
Phase = Literal["keys", "shares", "update", "consent", "reveal"]


class Refused(Exception):
    """A request that could unmask a device, or an answer that does not fit."""


class Advert(Struct, frozen=True, array_like=True):
    """A device's public keys for one attempt, and the hash of its own mask's seed."""

    attempt: Attempt
    channel: Key
    masking: Key
    seed_hash: Key


class Neighbour(Struct, frozen=True, array_like=True):
    """An advert, and the enrolled key that signed it."""

    signing: Key
    advert: Signed


class Request(Struct, frozen=True, array_like=True, tag="Request"):
    """The base of what the gateway asks of a device in an attempt at a sum."""

    attempt: Attempt


class AskKeys(Request, frozen=True, tag="AskKeys"):
    """A request for a device's fresh keys."""


class AskShares(Request, frozen=True, tag="AskShares"):
    """A request to share its secrets among its neighbours."""

    size: Annotated[int, Meta(ge=2, le=MAX_PLACES)]
    place: Place
    group: dict[Place, Neighbour]


class AskUpdate(Request, frozen=True, tag="AskUpdate"):
    """A request for its masked update."""

    sharers: Bitmap
    sealed: dict[Place, SealedShares]
    weight: Annotated[int, Meta(ge=1, le=MAX_WEIGHT)]
    bits: Annotated[int, Meta(ge=1, le=32)]


class AskConsent(Request, frozen=True, tag="AskConsent"):
    """A request to sign the list of those whose updates arrived."""

    survivors: Bitmap


class AskReveal(Request, frozen=True, tag="AskReveal"):
    """A request for the shares that take the masks off the sum."""

    consents: dict[Place, Signature]


class Reply(Struct, frozen=True, array_like=True, tag="Reply"):
    """The base of what a device answers."""

    attempt: Attempt


class Keys(Reply, frozen=True, tag="Keys"):
    """The answer to AskKeys."""

    advert: Signed


class Shares(Reply, frozen=True, tag="Shares"):
    """The answer to AskShares."""

    sealed: dict[Place, SealedShares]


class Consent(Reply, frozen=True, tag="Consent"):
    """The answer to AskConsent."""

    signature: Signature


class Reveal(Reply, frozen=True, tag="Reveal"):
    """The answer to AskReveal.

    For each neighbour, a share of its seed if it survived, and of its masking key if not.
    """

    seed: Secret
    shares: dict[Place, Secret]


class Withdrawal(Reply, frozen=True, tag="Withdrawal"):
    """A device's word that it leaves the attempt, and why."""

    reason: Annotated[str, Meta(max_length=200)]


class _Packed(Struct, array_like=True):
    record: (
        AskKeys
        | AskShares
        | AskUpdate
        | AskConsent
        | AskReveal
        | Keys
        | Shares
        | Consent
        | Reveal
        | Withdrawal
    )


def pack(record: Request | Reply) -> bytes:
    return msgspec.msgpack.encode([record])


def read(content: bytes) -> Request | Reply:
    return unpack(content, _Packed).record


def story(advert: Advert, size: int, place: int, sharers: bytes, survivors: bytes) -> bytes:
    """What a device signs to consent. Its advert ties that to one set of secrets."""
    return msgspec.msgpack.encode([advert, size, place, sharers, survivors])
