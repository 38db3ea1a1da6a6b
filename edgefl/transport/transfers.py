"""Carries messages that are larger than a packet.

The receiver drives: a receipt names the next missing chunks, and the sender follows them with
a poll. A broker keeps one topic in order, so a chunk is sent again only when it was lost, however
slow the link. There are no timers here: when the round's rules send a message again, only its
manifest travels, and the transfer goes on where it stopped.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from edgefl.transport.spool import Spool
from edgefl.wire import chunks
from edgefl.wire.envelope import MAX_BODY_BYTES
from edgefl.wire.errors import Dropped
from edgefl.wire.keys import unpack
from edgefl.wire.messages import CHUNKED, Manifest, Message, Poll, Receipt

WINDOW = 4
# After so many receipts that bring no chunk, each further one waits for a manifest.
FRUITLESS_TURNS = 8
TRANSFERS_PER_SENDER = 3
OUTBOX_BYTES = 32 * 2**20
OUTBOX_PARCELS = 32


class Outbox:
    """The large messages sent most recently, from which receipts are served."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._parcels: dict[bytes, chunks.Parcel] = {}

    def prepare(self, message: Message, push: bool) -> Iterator[Message | bytes]:
        """What to publish for a message. `push` sends all chunks unasked, for a broadcast."""
        content = msgspec.msgpack.encode(message)
        if len(content) <= MAX_BODY_BYTES:
            yield message
            return
        parcel = chunks.Parcel.wrap(content, self._secret)
        manifest = parcel.manifest(message.wire_name, push)
        transfer = chunks.transfer_of(manifest)
        self._remember(transfer, parcel)
        yield manifest
        if push:
            yield from map(parcel.chunk, range(chunks.chunk_count(manifest.size)))
            yield Poll(transfer, 0)

    def answer(self, receipt: Receipt) -> Iterator[Message | bytes]:
        if parcel := self._parcels.get(receipt.transfer):
            self._remember(receipt.transfer, parcel)
            count = chunks.chunk_count(len(parcel.content))
            yield from (parcel.chunk(index) for index in receipt.wanted if index < count)
            yield Poll(receipt.transfer, receipt.turn)

    def _remember(self, transfer: bytes, parcel: chunks.Parcel) -> None:
        self._parcels.pop(transfer, None)
        self._parcels[transfer] = parcel
        while len(self._parcels) > 2 and self._is_full():
            del self._parcels[next(iter(self._parcels))]

    def _is_full(self) -> bool:
        held = sum(len(parcel.content) for parcel in self._parcels.values())
        return held > OUTBOX_BYTES or len(self._parcels) > OUTBOX_PARCELS


@dataclass
class _Arrival:
    manifest: Manifest
    missing: set[int]
    turn: int = 0
    turns_left: int = FRUITLESS_TURNS

    def receipt(self, window: int) -> Receipt:
        self.turn += 1
        wanted = tuple(sorted(self.missing)[:window])
        return Receipt(chunks.transfer_of(self.manifest), self.turn, wanted)


class Inbox:
    """The large messages that are on their way in."""

    def __init__(self, spool: Spool, max_bytes: int) -> None:
        self._spool = spool
        self._max_bytes = max_bytes
        self._arrivals: defaultdict[str, dict[bytes, _Arrival]] = defaultdict(dict)

    def on_manifest(self, sender: str, manifest: Manifest) -> Receipt | None:
        chunks.check_manifest(manifest, self._max_bytes)
        if manifest.kind not in CHUNKED:
            raise Dropped("misshapen", f"a {manifest.kind!r} does not come in chunks")
        transfer, arrivals = chunks.transfer_of(manifest), self._arrivals[sender]
        if transfer in arrivals:
            arrivals[transfer].turns_left = max(1, arrivals[transfer].turns_left)
            # Chunks may still be on the link: ask only for a poll, which comes behind them.
            return arrivals[transfer].receipt(0)
        arrivals[transfer] = _Arrival(manifest, self._not_spooled(sender, manifest))
        if len(arrivals) > TRANSFERS_PER_SENDER:
            # Broadcasts go first, or a busy fleet would keep ending a slow device's download.
            older = list(arrivals)[:-1]
            del arrivals[min(older, key=lambda name: not arrivals[name].manifest.pushed)]
        self._spool.keep_only(sender, set(arrivals), spare=1)
        return None if manifest.pushed else arrivals[transfer].receipt(WINDOW)

    def on_poll(self, sender: str, poll: Poll) -> Receipt | None:
        arrival = self._arrivals[sender].get(poll.transfer)
        if not (arrival and arrival.turn == poll.turn and arrival.turns_left):
            return None
        arrival.turns_left -= 1
        return arrival.receipt(WINDOW)

    def on_chunk(self, sender: str, chunk: bytes) -> Message | None:
        """Returns the message once its last chunk is in."""
        transfer, index = chunks.address_of(chunk)
        arrival = self._arrivals.get(sender, {}).get(transfer)
        if arrival is None:
            raise Dropped("stale", "a chunk of no open transfer")
        if not chunks.is_listed(arrival.manifest, index, chunk):
            raise Dropped("forged", f"chunk {index} does not match its manifest")
        if index not in arrival.missing:
            raise Dropped("replayed", f"chunk {index} came before")
        self._spool.write(sender, transfer, index, chunk)
        arrival.missing.remove(index)
        arrival.turns_left = FRUITLESS_TURNS
        return None if arrival.missing else self._assemble(sender, arrival.manifest)

    def _assemble(self, sender: str, manifest: Manifest) -> Message:
        transfer = chunks.transfer_of(manifest)
        try:
            parts = (chunks.open_chunk(manifest, *held) for held in self._spooled(sender, manifest))
            return unpack(b"".join(parts), CHUNKED[manifest.kind])
        finally:
            del self._arrivals[sender][transfer]
            self._spool.discard(sender, transfer)

    def _not_spooled(self, sender: str, manifest: Manifest) -> set[int]:
        missing = set(range(chunks.chunk_count(manifest.size)))
        if self._spool.holds(sender, chunks.transfer_of(manifest)):
            held = self._spooled(sender, manifest)
            missing -= {index for index, chunk in held if chunks.is_listed(manifest, index, chunk)}
        # A message is assembled when a chunk completes it, so one must be left to come.
        return missing or {0}

    def _spooled(self, sender: str, manifest: Manifest) -> Iterator[tuple[int, bytes]]:
        transfer = chunks.transfer_of(manifest)
        for index in range(chunks.chunk_count(manifest.size)):
            size = chunks.chunk_bytes(manifest, index)
            yield index, self._spool.read(sender, transfer, index, size)
