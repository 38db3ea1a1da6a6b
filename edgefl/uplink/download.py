"""Fetches a package or a bundle from the gateway, once, and goes on where it stopped."""

import hashlib
import logging
import random
import shutil
import zipfile
from pathlib import Path

from edgefl.rounds.backoff import Backoff
from edgefl.rounds.participant import FIRST_ASK_S, LAST_ASK_S
from edgefl.wire.messages import CarriedOver, Fetch, Offer, Piece
from edgefl_models.files import new_folder, sync

log = logging.getLogger(__name__)

PACKAGE = "kit"
PACKAGE_PARTIAL = "kit.partial"


class _Transfer:
    """A resumable download of a file whose hash and size are known."""

    def __init__(self, path: Path, partial: Path, sha256: bytes, size: int, name: bytes) -> None:
        self.path = path
        self.retry = Backoff(FIRST_ASK_S, LAST_ASK_S, random.Random())
        self._partial, self._sha256, self._size, self._name = partial, sha256, size, name
        self._partial.touch()
        self._finish_if_whole()

    @property
    def done(self) -> bool:
        return self.path.exists()

    @property
    def held(self) -> int:
        return self._partial.stat().st_size

    def request(self) -> Fetch:
        return Fetch(self.held, self._name)

    def on_piece(self, piece: Piece, now: float) -> None:
        if not self.done and (piece.archive, piece.offset) == (self._name, self.held):
            with self._partial.open("ab") as file:
                file.write(piece.content)
            self.retry.restart(now, after_s=0)
            self._finish_if_whole()

    def _finish_if_whole(self) -> None:
        if self.held < self._size:
            return
        digest = hashlib.sha256()
        with self._partial.open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
        if digest.digest() == self._sha256:
            self._finish()
        else:
            log.warning("the model's files fail their hash; fetching them again")
            self._partial.write_bytes(b"")

    def _finish(self) -> None:
        sync(self._partial)
        self._partial.rename(self.path)


class Download(_Transfer):
    """That of a job's model package, which it unpacks."""

    def __init__(self, folder: Path, offer: Offer) -> None:
        for unpacked in folder.glob(f".{PACKAGE}.*.partial"):  # left by a crash
            shutil.rmtree(unpacked)
        partial = folder / PACKAGE_PARTIAL
        super().__init__(folder / PACKAGE, partial, offer.package, offer.package_bytes, b"")

    def _finish(self) -> None:
        with new_folder(self.path) as folder, zipfile.ZipFile(self._partial) as archive:
            archive.extractall(folder)
        self._partial.unlink()


class ArchiveDownload(_Transfer):
    """That of the bundle of an earlier job's release."""

    def __init__(self, path: Path, carried: CarriedOver) -> None:
        partial = path.with_name(f"{path.name}.{carried.archive[:8].hex()}.partial")
        for other in {*path.parent.glob(f"{path.name}*")} - {partial}:
            other.unlink()
        super().__init__(path, partial, carried.archive, carried.archive_bytes, carried.archive)

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
        self._partial.unlink(missing_ok=True)
