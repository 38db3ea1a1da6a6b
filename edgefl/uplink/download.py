"""Fetches the job's package from the gateway, once, and goes on where it stopped."""

import hashlib
import logging
import random
import shutil
import zipfile
from pathlib import Path

from edgefl.rounds.backoff import Backoff
from edgefl.rounds.participant import FIRST_ASK_S, LAST_ASK_S
from edgefl.wire.messages import Fetch, Offer, Piece
from edgefl_models.files import new_folder

log = logging.getLogger(__name__)

PACKAGE = "kit"
PACKAGE_PARTIAL = "kit.partial"


class Download:
    """A resumable download of a job's model package."""

    def __init__(self, folder: Path, offer: Offer) -> None:
        self.retry = Backoff(FIRST_ASK_S, LAST_ASK_S, random.Random())
        self._package = folder / PACKAGE
        self._partial = folder / PACKAGE_PARTIAL
        self._offer = offer
        for unpacked in folder.glob(f".{PACKAGE}.*.partial"):  # left by a crash
            shutil.rmtree(unpacked)
        self._partial.touch()
        self._finish_if_whole()

    @property
    def done(self) -> bool:
        return self._package.exists()

    @property
    def held(self) -> int:
        return self._partial.stat().st_size

    def request(self) -> Fetch:
        return Fetch(self.held)

    def on_piece(self, piece: Piece, now: float) -> None:
        if piece.offset == self.held:
            with self._partial.open("ab") as file:
                file.write(piece.content)
            self.retry.restart(now, after_s=0)
            self._finish_if_whole()

    def _finish_if_whole(self) -> None:
        if self.held < self._offer.package_bytes:
            return
        digest = hashlib.sha256()
        with self._partial.open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
        if digest.digest() != self._offer.package:
            log.warning("the model's files fail their hash; fetching them again")
            self._partial.write_bytes(b"")
            return
        with new_folder(self._package) as folder, zipfile.ZipFile(self._partial) as archive:
            archive.extractall(folder)
        self._partial.unlink()
