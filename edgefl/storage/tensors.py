"""Large tensors as safetensors files, each named by its hash and synced before a row names it."""

import hashlib
from collections.abc import Collection, Sequence
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy

from edgefl.storage.database import Damaged
from edgefl_models.files import write_file
from edgefl_models.weights import Weights

NOTHING = ""


def _name_of(pieces: Sequence[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return f"{digest.hexdigest()[:32]}.safetensors"


def _pieces_of(weights: Weights) -> list[memoryview]:
    """A safetensors file that points into the tensors. The library would copy them all twice."""
    table, pieces, start = {}, [], 0
    for name in sorted(weights, key=lambda name: (-weights[name].itemsize, name)):
        tensor = weights[name]
        table[name] = {
            "dtype": f"{tensor.dtype.kind.upper()}{8 * tensor.itemsize}",
            "shape": tensor.shape,
            "data_offsets": (start, start + tensor.nbytes),
        }
        pieces.append(np.ascontiguousarray(tensor, tensor.dtype.newbyteorder("<")).ravel().data)
        start += tensor.nbytes
    header = msgspec.json.encode(table)
    header += b" " * (-len(header) % 8)
    return [memoryview(len(header).to_bytes(8, "little") + header), *pieces]


class TensorFiles:
    """A folder of tensor files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save(self, weights: Weights) -> str:
        if not weights:
            return NOTHING
        pieces = _pieces_of(weights)
        name = _name_of(pieces)
        write_file(self._folder / name, pieces)
        return name

    def load(self, name: str) -> Weights:
        if name == NOTHING:
            return {}
        path = self._folder / name
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            raise Damaged(path, "it is missing") from None
        if _name_of([content]) != name:
            raise Damaged(path, "it fails its hash")
        return safetensors.numpy.load(content)

    def keep_only(self, names: Collection[str]) -> None:
        for path in self._folder.iterdir():
            if path.name not in names:
                path.unlink()
