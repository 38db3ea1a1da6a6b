"""A matrix of activations, gradients or weights, as it travels.

format (1 byte) | bits (1) | rows (4) | columns (4) | values

At 32 bits the values are little-endian floats. At 8 they are a float32 scale for each row, then a
signed byte for each value, so one token's size never coarsens another's. At 4 the scales are
followed by 16 float32 k-means centroids, then by labels, two to a byte and the first in its low
half.
"""

import struct
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from edgefl.codecs.scalar_kmeans import fit_centroids, nearest
from edgefl.wire.errors import Dropped

FORMAT = 1

Bits = Literal[4, 8, 32]
Matrix = NDArray[np.float32]

_START = struct.Struct("<BBII")
_TOP_LEVEL = np.float32(127)
_CENTROIDS = 16
_VALUES_TO_FIT = 8192


class NotFinite(ValueError):
    """The sender's own computation has diverged."""


def encoded_bytes(rows: int, columns: int, bits: int) -> int:
    if bits == 4:
        return _START.size + 4 * (rows + _CENTROIDS) + (rows * columns + 1) // 2
    return _START.size + rows * (4 * columns if bits == 32 else 4 + columns)


def encode_matrix(matrix: Matrix, bits: Bits) -> bytes:
    if not np.isfinite(matrix).all():
        raise NotFinite("a value is not a number")
    start = _START.pack(FORMAT, bits, *matrix.shape)
    if bits == 32:
        return start + matrix.astype("<f4", copy=False).tobytes()
    largest = np.abs(matrix).max(axis=1, keepdims=True)
    scales = np.maximum(largest / _TOP_LEVEL, np.finfo(np.float32).tiny)
    levels = matrix / scales
    values = _clustered(levels) if bits == 4 else np.rint(levels).astype(np.int8).tobytes()
    return start + scales.astype("<f4").tobytes() + values


def _clustered(levels: Matrix) -> bytes:
    """Fitted on whole rows, as a model's few large values keep to their columns."""
    sample = levels[:: max(1, levels.size // _VALUES_TO_FIT)]
    fitted = fit_centroids(sample.ravel(), _CENTROIDS)
    labels = np.pad(nearest(levels.ravel(), fitted), (0, levels.size % 2))
    centroids = np.pad(fitted, (0, _CENTROIDS - len(fitted))).astype("<f4")
    return centroids.tobytes() + (labels[0::2] | labels[1::2] << 4).tobytes()


def _unclustered(content: bytes, offset: int, count: int) -> Matrix:
    centroids = np.frombuffer(content, "<f4", _CENTROIDS, offset)
    pairs = np.frombuffer(content, np.uint8, offset=offset + 4 * _CENTROIDS)
    return centroids[np.stack([pairs & 15, pairs >> 4], axis=1).ravel()[:count]]


def decode_matrix(content: bytes, rows: int, columns: int) -> Matrix:
    """The receiver states the shape, so a sender cannot choose what is allocated."""
    starts: dict[bytes, int] = {_START.pack(FORMAT, b, rows, columns): b for b in (4, 8, 32)}
    bits = starts.get(content[: _START.size])
    if bits is None or len(content) != encoded_bytes(rows, columns, bits):
        raise Dropped("misshapen", f"not a matrix of {rows} by {columns} in format {FORMAT}")
    if bits == 32:
        matrix = np.frombuffer(content, "<f4", offset=_START.size).astype(np.float32)
    else:
        scales = np.frombuffer(content, "<f4", rows, _START.size)
        offset = _START.size + 4 * rows
        levels = (
            _unclustered(content, offset, rows * columns)
            if bits == 4
            else np.frombuffer(content, np.int8, offset=offset)
        )
        with np.errstate(all="ignore"):
            matrix = levels.reshape(rows, columns) * scales[:, None]
    if not np.isfinite(matrix).all():
        raise Dropped("misshapen", "a matrix holds a value that is not a number")
    return matrix.reshape(rows, columns)
