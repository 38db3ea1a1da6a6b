"""A device's one update: the change to its weights, and maybe its centroids."""

import struct
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from edgefl.codecs import Codec, PayloadError, make_exchange
from edgefl.codecs.payload import Reader, finite
from edgefl.job import Job
from edgefl.methods import trainables_of
from edgefl.methods.one_shot.model.gates import CENTROIDS
from edgefl_models.package import ModelPackage
from edgefl_models.weights import Weights

FORMAT = 1
_HEADER = struct.Struct("<BH")  # format, centroids

# No later round makes up for what the codec drops, so it keeps every value, and more levels.
LEVELS = 16


@dataclass(frozen=True)
class UploadCodec(Codec):
    """The weights' change and the centroids. Of those only directions count: 8 bits, no scale."""

    weights: Codec
    centroids: int
    width: int

    def encode(self, update: Weights, plan: bytes) -> bytes:
        table = finite(update.get(CENTROIDS, np.zeros((0, self.width), np.float32)))
        table = table[table.any(1)]
        levels = np.rint(127 * table / np.abs(table).max(1, keepdims=True, initial=0))
        change = {name: tensor for name, tensor in update.items() if name != CENTROIDS}
        start = _HEADER.pack(FORMAT, len(table)) + levels.astype(np.int8).tobytes()
        return start + self.weights.encode(change, plan)

    def decode(self, payload: bytes) -> Weights:
        reader = Reader(payload)
        version, count = _HEADER.unpack(reader.array(np.uint8, _HEADER.size).tobytes())
        if version != FORMAT:
            raise PayloadError(f"the upload has format {version}; this edgefl reads {FORMAT}")
        if count > self.centroids:
            raise PayloadError(f"it has {count} centroids, and the job allows {self.centroids}")
        table = np.zeros((self.centroids, self.width), np.float32)
        table[:count] = reader.array(np.int8, count * self.width).reshape(count, self.width)
        return {**self.weights.decode(bytes(reader.rest)), CENTROIDS: table}


def upload_codec(job: Job, package: ModelPackage, centroids: int) -> UploadCodec:
    given = job.exchange
    settings = replace(given, keep_up=given.keep_up or 1.0, centroids=given.centroids or LEVELS)
    exchange = make_exchange(replace(job, exchange=settings), trainables_of(package))
    width = package.shapes["head.weight"][1] if centroids else 0
    return UploadCodec(exchange.up, centroids, width)
