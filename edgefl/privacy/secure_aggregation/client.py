"""A device's side of one attempt.

Its secrets, and the shares that it holds for others, are never stored. A device that restarts
can say no more about the attempt, so it can never be made to tell two stories.
"""

import secrets

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from numpy.typing import NDArray

from edgefl.privacy.secure_aggregation import masks, ring
from edgefl.privacy.secure_aggregation.records import (
    SECRET_BYTES,
    Advert,
    AskConsent,
    AskKeys,
    AskReveal,
    AskShares,
    AskUpdate,
    Consent,
    Keys,
    Refused,
    Reply,
    Request,
    Reveal,
    Shares,
    story,
)
from edgefl.wire.errors import Dropped
from edgefl.wire.keys import Identity, verify

# Each key seals one message.
_NONCE = bytes(12)


class MaskingClient:
    """A device's side of one attempt at secure aggregation. It answers each phase once."""

    def __init__(self, attempt: bytes, identity: Identity, threshold: int) -> None:
        self.attempt = attempt
        self.terms: AskUpdate | None = None
        self.has_masked = False
        self._identity, self._threshold = identity, threshold
        channel, self._key_secret, self._seed = (secrets.token_bytes(SECRET_BYTES) for _ in "abc")
        self._channel, self._masking = map(masks.private_key, (channel, self._key_secret))
        sealing, masking = map(masks.public_bytes, (self._channel, self._masking))
        self._advert = Advert(attempt, sealing, masking, masks.derive(self._seed, "hash"))
        self._answered: list[tuple[Request, Reply | None]] = []

    def answer(self, request: Request) -> Reply | None:
        """Phases come in order, and each has one answer. Raises Refused."""
        for earlier, reply in self._answered:
            if earlier == request:
                return reply
        try:
            reply = self._answer(request)
        except Dropped as error:
            raise Refused(str(error)) from error
        self._answered.append((request, reply))
        return reply

    def _answer(self, request: Request) -> Reply | None:
        match len(self._answered), request:
            case 0, AskKeys():
                return Keys(self.attempt, self._identity.signed("advert", self._advert))
            case 1, AskShares() as ask_shares:
                return self._share(ask_shares)
            case 2, AskUpdate() as ask_update:
                self._take_shares(ask_update)
                return None
            case 3, AskConsent() as ask_consent if self.has_masked:
                return self._consent(ask_consent)
            case 4, AskReveal() as ask_reveal:
                return self._reveal(ask_reveal)
        raise Refused("the request is out of turn, or differs from the one before")

    def _share(self, request: AskShares) -> Shares:
        self.size, self._place = request.size, request.place
        group = ring.group_of(self._place, self.size)
        if self._place >= self.size or sorted(request.group) != group:
            raise Refused("the neighbours are not those of this device's place")
        self._require_enough(set(range(self.size)))
        self._signers = {place: peer.signing for place, peer in request.group.items()}
        self._adverts = {
            place: peer.advert.verified(peer.signing, "advert", Advert)
            for place, peer in request.group.items()
        }
        if self._adverts.pop(self._place) != self._advert:
            raise Refused("this device's keys are not the ones that it made")
        repeated = len(set(self._signers.values())) < len(group)
        if repeated or any(each.attempt != self.attempt for each in self._adverts.values()):
            raise Refused("a neighbour is listed twice, or with old keys")
        self._agreed = {p: masks.agree(self._channel, a.channel) for p, a in self._adverts.items()}
        needed = ring.majority(self.size)
        seeds, keys = (Shamir.split(needed, len(group), s) for s in (self._seed, self._key_secret))
        sealed = {
            place: self._cipher(self._place, place).encrypt(_NONCE, seed + key, None)
            for place, (_, seed), (_, key) in zip(group, seeds, keys, strict=True)
            if place != self._place
        }
        return Shares(self.attempt, sealed)

    def _cipher(self, sender: int, recipient: int) -> ChaCha20Poly1305:
        agreed = self._agreed[recipient if sender == self._place else sender]
        return ChaCha20Poly1305(masks.derive(agreed, f"{self.size} {sender} {recipient}"))

    def _take_shares(self, request: AskUpdate) -> None:
        self._sharers = ring.from_bitmap(request.sharers, self.size)
        self._require_enough(self._sharers)
        if request.sealed.keys() != self._sharers & self._adverts.keys():
            raise Refused("the shares are not from the neighbours named")
        try:
            self._held = {
                place: self._cipher(place, self._place).decrypt(_NONCE, sealed, None)
                for place, sealed in request.sealed.items()
            }
        except InvalidTag as error:
            raise Refused("a neighbour's shares do not open") from error
        self.terms = request

    def mask(self, values: NDArray[np.int32]) -> bytes:
        """Only once, as two vectors under one mask would show their difference."""
        if self.terms is None or self.has_masked:
            raise Refused("the masks are not ready, or have been used")
        self.has_masked = True
        vector = values.view(np.uint32) + masks.mask(self._seed, len(values))
        for place in self._held:
            other = self._adverts[place].masking
            vector += masks.pair_mask(self._masking, other, len(values), lower=self._place < place)
        return masks.write_vector(vector, self.terms.bits)

    def _consent(self, request: AskConsent) -> Consent:
        self._survivors = ring.from_bitmap(request.survivors, self.size)
        if not self._survivors <= self._sharers:
            raise Refused("a survivor never took part")
        self._require_enough(self._survivors)
        self._lists = [ring.to_bitmap(each, self.size) for each in (self._sharers, self._survivors)]
        signature = self._identity.sign("consent", self._story(self._advert, self._place))
        return Consent(self.attempt, signature)

    def _story(self, advert: Advert, place: int) -> bytes:
        return story(advert, self.size, place, *self._lists)

    def _reveal(self, request: AskReveal) -> Reveal:
        witnesses = request.consents.keys() & self._adverts.keys()
        if len(witnesses) + 1 < ring.majority(self.size):
            raise Refused("too few neighbours agree on who is in the sum")
        for place in witnesses:
            told = self._story(self._adverts[place], place)
            verify(self._signers[place], "consent", told, request.consents[place])
        shares = {
            place: both[:SECRET_BYTES] if place in self._survivors else both[SECRET_BYTES:]
            for place, both in self._held.items()
        }
        return Reveal(self.attempt, self._seed, shares)

    def _require_enough(self, places: set[int]) -> None:
        if self._place not in places:
            raise Refused("this device is not among them")
        if len(places) < self._threshold:
            raise Refused(f"a sum needs {self._threshold} devices, and {len(places)} are left")
        if len(places & set(ring.group_of(self._place, self.size))) < ring.majority(self.size):
            raise Refused("too few of this device's neighbours are left")
