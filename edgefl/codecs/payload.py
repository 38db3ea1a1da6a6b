"""What every payload has: a header, an order of tensors, and checks on the way in and out."""

import math
import struct
import zlib
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import zstandard
from numpy.typing import DTypeLike, NDArray

from edgefl_models.weights import Shapes, Weights, shapes_of

VERSION = 1
HEADER = struct.Struct("<BBI")  # version, kind, CRC-32 of the tensors' names and shapes

# The streams are close to independent symbols, on which short matches cost more than they save.
# So this leaves nearly all the work to zstd's Huffman coder.
HUFFMAN = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7
)


class PayloadError(ValueError):
    """An update that cannot be encoded, or bytes that are not a payload of this job."""


class Kind(IntEnum):
    """The codec that made a payload, as its header names it."""

    NONE = 0
    KMEANS = 1
    # 2 to 4 are taken: stored steps may have them.
    BUDGETED = 5
    SUM_PLAN = 6


def header(kind: Kind, shapes: Shapes) -> bytes:
    layout = "".join(f"{name}{list(shapes[name])}" for name in sorted(shapes))
    return HEADER.pack(VERSION, kind, zlib.crc32(layout.encode()))


class Reader:
    """A reader of arrays from untrusted bytes, which never copies or passes their end."""

    def __init__(self, content: bytes) -> None:
        self.rest = memoryview(content)

    def array(self, dtype: DTypeLike, count: int) -> NDArray:
        size = count * np.dtype(dtype).itemsize
        if size > len(self.rest):
            raise PayloadError("the payload ends too early")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return np.frombuffer(taken, dtype)

    def number(self, dtype: DTypeLike) -> int:
        return int(self.array(dtype, 1)[0])

    def floats(self, count: int) -> NDArray[np.float32]:
        return finite(self.array("<f4", count).astype(np.float32))

    def decompressed(self, limit: int) -> "Reader":
        """Takes all that is left as one zstd frame, which must declare at most `limit` bytes."""
        try:
            if not 0 <= zstandard.frame_content_size(self.rest) <= limit:
                raise PayloadError("the payload would unpack to more than this job can need")
            unpacker = zstandard.ZstdDecompressor()
            return Reader(unpacker.decompress(self.rest, allow_extra_data=False))
        except zstandard.ZstdError as error:
            raise PayloadError(f"the payload is damaged: {error}") from error

    def finish(self) -> None:
        if len(self.rest):
            raise PayloadError(f"the payload has {len(self.rest)} bytes too many")


def open_payload(payload: bytes, kind: Kind, shapes: Shapes) -> Reader:
    reader = Reader(payload)
    version, found, _ = HEADER.unpack(reader.array(np.uint8, HEADER.size).tobytes())
    if version != VERSION:
        raise PayloadError(f"the payload has format {version}; this edgefl reads format {VERSION}")
    if found != kind:
        raise PayloadError("the payload was made by another codec")
    if payload[: HEADER.size] != header(kind, shapes):
        raise PayloadError("the payload was made for tensors of other names or shapes")
    return reader


def compress(streams: Sequence[NDArray[np.uint8]]) -> bytes:
    """One zstd frame in which each stream starts a block, and so gets a code of its own."""
    size = sum(stream.size for stream in streams)
    packer = zstandard.ZstdCompressor(compression_params=HUFFMAN).compressobj(size)
    parts = []
    for stream in streams:
        parts.append(packer.compress(stream.tobytes()))
        parts.append(packer.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
    return b"".join([*parts, packer.flush()])


def finite(values: NDArray[np.float32]) -> NDArray[np.float32]:
    if not np.isfinite(values).all():
        raise PayloadError("a value is infinite or not a number")
    return values


def flat_tensors(update: Weights, shapes: Shapes) -> list[NDArray[np.float32]]:
    """The tensors in a payload's order, which is that of their names."""
    if shapes_of(update) != shapes:
        raise PayloadError("the update does not have the job's tensors and shapes")
    return [np.asarray(update[name], np.float32).ravel() for name in sorted(shapes)]


def offsets(shapes: Shapes) -> NDArray[np.int64]:
    """Where each tensor starts when all are laid end to end, then where the last one ends."""
    return np.cumsum([0, *(math.prod(shapes[name]) for name in sorted(shapes))], dtype=np.int64)


def value_count(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def flat_views(values: NDArray[np.float32], shapes: Shapes) -> Weights:
    """Each tensor's stretch of `values`, in a payload's order."""
    return dict(zip(sorted(shapes), np.split(values, offsets(shapes)[1:])[:-1], strict=True))


def unflatten(values: NDArray[np.float32], shapes: Shapes) -> Weights:
    pieces = flat_views(values, shapes)
    return {name: pieces[name].reshape(shape) for name, shape in shapes.items()}
