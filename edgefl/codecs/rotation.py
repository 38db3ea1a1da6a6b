"""A public random rotation, after which any vector's values are close to normally distributed."""

import hashlib

import numpy as np

from edgefl.codecs.projection import Floats

SHORTEST = 64  # fewer values would not show whether a sum has wrapped


def rotated_length(count: int) -> int:
    return int(np.prod(_grid(count)))


def rotate(values: Floats, seed: bytes) -> Floats:
    """Random signs, then a Hartley transform. The result has `rotated_length` values."""
    padded = np.pad(values, (0, rotated_length(len(values)) - len(values)))
    return _hartley(_flipped(padded, seed).reshape(_grid(len(values))))


def rotate_back(rotated: Floats, count: int, seed: bytes) -> Floats:
    """The first `count` values. Where `rotated` was cut short, zeros stand for the rest."""
    padded = np.pad(rotated, (0, rotated_length(count) - len(rotated)))
    return _flipped(_hartley(padded.reshape(_grid(count))), seed)[:count]


def _grid(count: int) -> tuple[int, int]:
    """Near a square, so that there is little padding and both transforms are short."""
    count = max(count, SHORTEST)
    columns = 1 << (count.bit_length() - 1) // 2
    return -(-count // columns), columns


def _flipped(values: Floats, seed: bytes) -> Floats:
    stream = np.frombuffer(hashlib.shake_128(seed).digest(-(-len(values) // 8)), np.uint8)
    return np.where(np.unpackbits(stream, count=len(values)), -values, values)


def _hartley(grid: Floats) -> Floats:
    """It is its own inverse."""
    spectrum = np.fft.fft2(grid, norm="ortho").ravel()
    return (spectrum.real - spectrum.imag).astype(np.float32, copy=False)
