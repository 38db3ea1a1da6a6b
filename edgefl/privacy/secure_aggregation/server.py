"""The gateway's side of one attempt. Its caller says when each phase is over."""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from numpy.typing import NDArray

from edgefl.privacy.secure_aggregation import masks, ring
from edgefl.privacy.secure_aggregation.records import (
    Advert,
    AskConsent,
    AskKeys,
    AskReveal,
    AskShares,
    AskUpdate,
    Consent,
    Keys,
    Neighbour,
    Phase,
    Refused,
    Reply,
    Request,
    Reveal,
    Shares,
    story,
)
from edgefl.wire.errors import Dropped
from edgefl.wire.keys import verify


class MaskingServer:
    """The gateway's side of one attempt at secure aggregation.

    `answered` holds the devices that have done their part in this phase.
    """

    def __init__(self, length: int) -> None:
        self.attempt = secrets.token_bytes(16)
        self.phase: Phase = "keys"
        self.answered: set[str] = set()
        self.weights: Mapping[str, int] = {}
        self.size = 0
        self._total = np.zeros(length, np.uint32)
        self._peers: dict[str, Neighbour] = {}
        self._adverts: dict[str, Advert] = {}
        self._sealed_for: defaultdict[int, dict[int, bytes]] = defaultdict(dict)
        self._consents: dict[int, bytes] = {}
        self._shares_of: defaultdict[int, dict[int, bytes]] = defaultdict(dict)

    def request(self, device: str) -> Request:
        if self.phase == "keys":
            return AskKeys(self.attempt)
        place = self._places[device]
        group = ring.group_of(place, self.size)
        if self.phase == "shares":
            peers = {other: self._peers[self._names[other]] for other in group}
            return AskShares(self.attempt, self.size, place, peers)
        if self.phase == "update":
            sealed, weight = self._sealed_for[place], self.weights[device]
            return AskUpdate(self.attempt, self._sharers_bitmap, sealed, weight, self._bits)
        if self.phase == "consent":
            return AskConsent(self.attempt, self._survivors_bitmap)
        witnesses = [other for other in group if other != place and other in self._consents]
        enough = witnesses[: ring.majority(self.size) - 1]
        return AskReveal(self.attempt, {other: self._consents[other] for other in enough})

    def take(self, device: str, signing_key: bytes, reply: Reply) -> None:
        """Ignores a reply from an earlier phase. Raises Refused, and then changes nothing."""
        try:
            match self.phase, reply:
                case "keys", Keys(advert=signed):
                    self._take_keys(device, Neighbour(signing_key, signed))
                case "shares", Shares(sealed=sealed):
                    self._take_shares(self._places[device], sealed)
                case "consent", Consent(signature=signature):
                    self._take_consent(device, signature)
                case "reveal", Reveal(seed=seed, shares=shares):
                    self._take_reveal(self._places[device], seed, shares)
                case _:
                    return
        except Dropped as error:
            raise Refused(str(error)) from error
        self.answered.add(device)

    def add(self, device: str, masked: bytes) -> None:
        self._total += masks.read_vector(masked, len(self._total), self._bits)
        self.answered.add(device)

    def ask_shares(self, devices: Iterable[str]) -> None:
        # A new order each time, so that a site that goes dark is no gap in the ring.
        self._names = list(devices)
        secrets.SystemRandom().shuffle(self._names)
        self._places = {name: place for place, name in enumerate(self._names)}
        self.size = len(self._names)
        self._enter("shares")

    def ask_updates(self, weights: Mapping[str, int], largest_value: int) -> None:
        self.weights = weights
        self._bits = masks.bits_for(largest_value * sum(weights.values()))
        self._sharers = {self._places[name] for name in self.answered}
        self._sharers_bitmap = ring.to_bitmap(self._sharers, self.size)
        self._enter("update")

    def ask_consent(self) -> None:
        self._survivors = {self._places[name] for name in self.answered}
        self._survivors_bitmap = ring.to_bitmap(self._survivors, self.size)
        self._masked_by = set(self._sharers)
        self._enter("consent")

    def ask_reveal(self) -> None:
        self._enter("reveal")

    @property
    def can_unmask(self) -> bool:
        needed = ring.majority(self.size)
        return all(len(self._shares_of[place]) >= needed for place in self._masked_by)

    def unmask(self, max_secrets: int) -> NDArray[np.int32] | None:
        """Rebuilds a few of the missing devices' secrets, which is slow. None until all are."""
        for place in sorted(self._masked_by)[:max_secrets]:
            index = {holder: at + 1 for at, holder in enumerate(ring.group_of(place, self.size))}
            shares = [(index[holder], share) for holder, share in self._shares_of[place].items()]
            remove = self._remove_own_mask if place in self._survivors else self._remove_pair_masks
            remove(place, Shamir.combine(shares[: ring.majority(self.size)]))
        return None if self._masked_by else masks.signed(self._total, self._bits)

    def _enter(self, phase: Phase) -> None:
        self.phase, self.answered = phase, set()

    def _take_keys(self, device: str, peer: Neighbour) -> None:
        advert = peer.advert.verified(peer.signing, "advert", Advert)
        if advert.attempt != self.attempt:
            raise Refused("its keys are for another attempt")
        for key in (advert.channel, advert.masking):
            masks.agree(masks.private_key(self.attempt), key)
        self._peers[device], self._adverts[device] = peer, advert

    def _take_shares(self, place: int, sealed: dict[int, bytes]) -> None:
        if sealed.keys() != set(ring.group_of(place, self.size)) - {place}:
            raise Refused("its shares are not for its neighbours")
        for recipient, shares in sealed.items():
            self._sealed_for[recipient][place] = shares

    def _take_consent(self, device: str, signature: bytes) -> None:
        place, sets = self._places[device], (self._sharers_bitmap, self._survivors_bitmap)
        told = story(self._adverts[device], self.size, place, *sets)
        verify(self._peers[device].signing, "consent", told, signature)
        self._consents[place] = signature

    def _take_reveal(self, place: int, seed: bytes, shares: dict[int, bytes]) -> None:
        if shares.keys() != self._sealed_for[place].keys():
            raise Refused("its shares are not those that it was given")
        if place in self._masked_by:
            self._remove_own_mask(place, seed)
        for owner, share in shares.items():
            self._shares_of[owner][place] = share

    def _remove_own_mask(self, place: int, seed: bytes) -> None:
        if masks.derive(seed, "hash") != self._adverts[self._names[place]].seed_hash:
            raise Refused("a seed is not the one that was promised")
        self._total -= masks.mask(seed, len(self._total))
        self._masked_by.remove(place)

    def _remove_pair_masks(self, place: int, secret: bytes) -> None:
        """Adds the masks that the missing device would have added."""
        key = masks.private_key(secret)
        if masks.public_bytes(key) != self._adverts[self._names[place]].masking:
            raise Refused("a rebuilt key is not the one that was promised")
        for other in self._survivors.intersection(ring.group_of(place, self.size)):
            public = self._adverts[self._names[other]].masking
            self._total += masks.pair_mask(key, public, len(self._total), lower=place < other)
        self._masked_by.remove(place)
