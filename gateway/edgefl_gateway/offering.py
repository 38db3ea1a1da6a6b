"""What a device needs before its first round: the job and the kit."""

import hashlib
import os
from pathlib import Path

import msgspec

from edgefl.storage.database import Damaged
from edgefl.wire.messages import PROTOCOL, Fetch, Hello, Offer, Piece
from edgefl_gateway.store import Setup

PIECE_BYTES = 2**20


class Offering:
    def __init__(self, setup: Setup, archive: Path) -> None:
        content = archive.read_bytes()
        if hashlib.sha256(content).digest() != setup.kit:
            raise Damaged(archive, "it fails its hash")
        self.offer = Offer(msgspec.json.encode(setup.job.for_devices()), setup.kit, len(content))
        self._archive = archive
        self._codec = setup.job.exchange.codec

    def suits(self, hello: Hello) -> bool:
        return PROTOCOL in hello.protocols and self._codec in hello.codecs

    def piece(self, fetch: Fetch) -> Piece:
        with self._archive.open("rb") as file:
            return Piece(fetch.offset, os.pread(file.fileno(), PIECE_BYTES, fetch.offset))
