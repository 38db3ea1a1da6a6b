"""What the gateway asks in each phase of an attempt at a sum, and what a device answers.

A place is a device's number in the attempt. A set of places travels as a bitmap.
"""

import hashlib
from collections.abc import Collection, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from edgefl.wire.keys import Key, unpack
from edgefl.wire.messages import Call

FORMAT = 2
MAX_PLACES = 100_000
FULL_WEIGHT = 2**16 - 1
SECRET_BYTES = 16
# No sum is opened of which one device has more. Weights begin at a half or less.
LARGEST_SHARE = 0.75

Attempt = Annotated[bytes, Meta(min_length=16, max_length=16)]
Secret = Annotated[bytes, Meta(min_length=SECRET_BYTES, max_length=SECRET_BYTES)]
Place = Annotated[int, Meta(ge=0, lt=MAX_PLACES)]
Size = Annotated[int, Meta(ge=2, le=MAX_PLACES)]
Weight = Annotated[int, Meta(ge=0, le=FULL_WEIGHT)]
Bitmap = Annotated[bytes, Meta(max_length=MAX_PLACES // 8)]
Signature = Annotated[bytes, Meta(max_length=64)]
SealedShares = Annotated[bytes, Meta(min_length=48, max_length=48)]
Phase = Literal["keys", "shares", "update", "consent", "reveal"]


class Refused(Exception):
    """A request that could unmask a device, or an answer that does not fit."""


class TooFew(Refused):
    """A sum of fewer updates than a device's owner, or the job, allows."""


class Advert(Struct, frozen=True, array_like=True):
    """A device's public keys for one attempt, and the fewest updates that may hide its own."""

    channel: Key
    masking: Key
    threshold: Size

    def content(self, attempt: bytes) -> bytes:
        """What its device signs."""
        return msgspec.msgpack.encode([attempt, self])


class Neighbour(Struct, frozen=True, array_like=True):
    """An advert, its signature, and the enrolled key that made it."""

    signing: Key
    advert: Advert
    signature: Signature


class Request(Struct, frozen=True, array_like=True, tag="Request"):
    """The base of what the gateway asks of a device in an attempt at a sum."""

    attempt: Attempt


class AskKeys(Request, frozen=True, tag="AskKeys"):
    """A request for a device's fresh keys."""


class AskShares(Request, frozen=True, tag="AskShares"):
    """A request to share its secrets among its neighbours."""

    size: Size
    place: Place
    neighbours: dict[Place, Neighbour]


class AskUpdate(Request, frozen=True, tag="AskUpdate"):
    """A request for its masked update. A place that shared no secrets has a weight of 0."""

    weights: Annotated[tuple[Weight, ...], Meta(max_length=MAX_PLACES)]
    sealed: dict[Place, SealedShares]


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
    """The answer to AskKeys, with the hash of the seed of the device's own mask."""

    advert: Advert
    signature: Signature
    seed_hash: Key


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
    """A device's word that it leaves the attempt. With a `reason`, it would leave another too."""

    reason: Annotated[str, Meta(max_length=200)] = ""


class _Requests(Struct, array_like=True):
    format: Literal[2]
    records: Annotated[
        list[AskKeys | AskShares | AskUpdate | AskConsent | AskReveal], Meta(max_length=2)
    ]


class _Replies(Struct, array_like=True):
    format: Literal[2]
    records: Annotated[list[Keys | Shares | Consent | Reveal | Withdrawal], Meta(max_length=2)]


def pack(records: Sequence[Request | Reply]) -> bytes:
    """One for this round's attempt, and perhaps one that prepares the next."""
    return msgspec.msgpack.encode([FORMAT, records])


def read_requests(content: bytes) -> Sequence[Request]:
    return unpack(content, _Requests).records


def read_replies(content: bytes) -> Sequence[Reply]:
    return unpack(content, _Replies).records


def terms_of(call: Call, weights: Sequence[int]) -> bytes:
    """The hash of all that must be the same for every device: model, plan and weights."""
    return hashlib.sha256(msgspec.msgpack.encode([call.base, call.plan, weights])).digest()


def statement(advert: Advert, place: int, terms: bytes, survivors: bytes) -> bytes:
    """What a device signs to consent. Its advert ties that to one set of secrets."""
    return msgspec.msgpack.encode([advert, place, terms, survivors])


def is_dominated(weights: Collection[int]) -> bool:
    return max(weights) > LARGEST_SHARE * sum(weights)
