"""The gateway's part of each release that a device may be serving, on ONNX Runtime."""

import tempfile
import threading
from pathlib import Path

from edgefl.methods.split.packages import write_side_bundle
from edgefl.wire.messages import Version, read_release
from edgefl_gateway.store import SCRATCH, GatewayStore
from edgefl_models.sessions import Sessions


class Engines:
    """`follow` is for the thread that has the database. A release is loaded when first needed."""

    def __init__(self, store: GatewayStore) -> None:
        self._store, self._package = store, store.package()
        self._files: dict[Version, str] = {}
        self._loaded: dict[Version, Sessions] = {}
        self._loading = threading.Lock()

    def follow(self) -> None:
        book = self._store.book()
        kept = [(book.previous.signed, book.previous.weights)] if book.previous else []
        kept += [(signed, book.weights) for signed in [book.releases.current] if signed]
        if trial := book.releases.trial:
            kept.append((trial, self._store.checkpoint().weights))
        self._files = {read_release(signed).version: file for signed, file in kept}

    def engine_for(self, version: Version) -> Sessions | None:
        with self._loading:
            files = self._files
            self._loaded = {each: held for each, held in self._loaded.items() if each in files}
            if version in files and version not in self._loaded:
                self._loaded[version] = self._load(files[version])
            return self._loaded.get(version)

    def _load(self, file: str) -> Sessions:
        with tempfile.TemporaryDirectory(dir=self._store.folder / SCRATCH) as folder:
            write_side_bundle(
                self._package, "gateway", self._store.tensors.load(file), Path(folder)
            )
            return Sessions(Path(folder), threads=1)
