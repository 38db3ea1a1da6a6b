"""Large tensors as safetensors files, each named by its hash and synced before a row names it."""

import hashlib
from collections.abc import Collection
from pathlib import Path

import safetensors.numpy

from edgefl.storage.database import Damaged
from edgefl_models.files import write_file
from edgefl_models.weights import Weights

NOTHING = ""


def _name_of(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:32]}.safetensors"


class TensorFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save(self, weights: Weights) -> str:
        if not weights:
            return NOTHING
        content = safetensors.numpy.save(weights)
        name = _name_of(content)
        write_file(self._folder / name, content)
        return name

    def load(self, name: str) -> Weights:
        if name == NOTHING:
            return {}
        path = self._folder / name
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            raise Damaged(path, "it is missing") from None
        if _name_of(content) != name:
            raise Damaged(path, "it fails its hash")
        return safetensors.numpy.load(content)

    def keep_only(self, names: Collection[str]) -> None:
        for path in self._folder.iterdir():
            if path.name not in names:
                path.unlink()
