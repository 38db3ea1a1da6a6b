"""Holds chunks on disk until their message is whole, so memory stays flat and restarts resume.

Nothing here is synced: a chunk is checked against its manifest whenever it is read back.
"""

import os
from collections import defaultdict
from pathlib import Path

from edgefl.wire.envelope import MAX_PACKET_BYTES


class Spool:
    """A folder of the chunks of messages that are not yet whole."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)
        # Listing the folder for each transfer would take time by the square of the fleet.
        self._files: defaultdict[str, set[Path]] = defaultdict(set)
        for path in folder.iterdir():
            self._files[path.name.partition("_")[0]].add(path)

    def write(self, sender: str, transfer: bytes, index: int, chunk: bytes) -> None:
        path = self._path(sender, transfer)
        path.touch()
        self._files[sender].add(path)
        with path.open("r+b") as file:
            file.seek(index * MAX_PACKET_BYTES)
            file.write(chunk)

    def read(self, sender: str, transfer: bytes, index: int, size: int) -> bytes:
        with self._path(sender, transfer).open("rb") as file:
            return os.pread(file.fileno(), size, index * MAX_PACKET_BYTES)

    def holds(self, sender: str, transfer: bytes) -> bool:
        return self._path(sender, transfer).exists()

    def discard(self, sender: str, transfer: bytes) -> None:
        self._remove(sender, self._path(sender, transfer))

    def keep_only(self, sender: str, transfers: set[bytes], spare: int) -> None:
        """Removes a sender's other files, but for the newest `spare`, which may yet resume."""
        kept = {self._path(sender, transfer) for transfer in transfers}
        others = [path for path in self._files[sender] - kept if path.exists()]
        for path in sorted(others, key=lambda path: -path.stat().st_mtime_ns)[spare:]:
            self._remove(sender, path)

    def _remove(self, sender: str, path: Path) -> None:
        self._files[sender].discard(path)
        path.unlink(missing_ok=True)

    def _path(self, sender: str, transfer: bytes) -> Path:
        return self._folder / f"{sender}_{transfer.hex()}"
