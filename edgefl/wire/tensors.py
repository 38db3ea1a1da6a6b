"""A matrix of activations, gradients or weights, as it travels.

format (1 byte) | bits (1) | rows (4) | columns (4) | values

At 32 bits the values are little-endian floats. At 8 they are a float32 scale for each row, then a
signed byte for each value, so one token's size never coarsens another's.
"""

import struct
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from edgefl.wire.errors import Dropped

FORMAT = 1

Bits = Literal[8, 32]
Matrix = NDArray[np.float32]

_START = struct.Struct("<BBII")
_TOP_LEVEL = np.float32(127)


class NotFinite(ValueError):
    """The sender's own computation has diverged."""


def encoded_bytes(rows: int, columns: int, bits: int) -> int:
    return _START.size + rows * (4 * columns if bits == 32 else 4 + columns)


def encode_matrix(matrix: Matrix, bits: Bits) -> bytes:
    if not np.isfinite(matrix).all():
        raise NotFinite("a value is not a number")
    start = _START.pack(FORMAT, bits, *matrix.shape)
    if bits == 32:
        return start + matrix.astype("<f4", copy=False).tobytes()
    largest = np.abs(matrix).max(axis=1, keepdims=True)
    scales = np.maximum(largest / _TOP_LEVEL, np.finfo(np.float32).tiny)
    levels = np.rint(matrix / scales).astype(np.int8)
    return start + scales.astype("<f4").tobytes() + levels.tobytes()


def decode_matrix(content: bytes, rows: int, columns: int) -> Matrix:
    """The receiver states the shape, so a sender cannot choose what is allocated."""
    starts: dict[bytes, int] = {_START.pack(FORMAT, b, rows, columns): b for b in (8, 32)}
    bits = starts.get(content[: _START.size])
    if bits is None or len(content) != encoded_bytes(rows, columns, bits):
        raise Dropped("misshapen", f"not a matrix of {rows} by {columns} in format {FORMAT}")
    if bits == 32:
        matrix = np.frombuffer(content, "<f4", offset=_START.size).astype(np.float32)
    else:
        scales = np.frombuffer(content, "<f4", rows, _START.size)
        levels = np.frombuffer(content, np.int8, offset=_START.size + 4 * rows)
        with np.errstate(all="ignore"):
            matrix = levels.reshape(rows, columns) * scales[:, None]
    if not np.isfinite(matrix).all():
        raise Dropped("misshapen", "a matrix holds a value that is not a number")
    return matrix.reshape(rows, columns)
