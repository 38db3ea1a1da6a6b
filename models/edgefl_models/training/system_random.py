"""Draws that nobody can repeat or predict, from the operating system. Needs no torch."""

import math
import os

import numpy as np
from numpy.typing import NDArray

from edgefl_models.examples import Indexes

AT_ONCE = 1 << 16


def uniform(count: int) -> NDArray[np.float64]:
    """From 0 up to, but not including, 1."""
    return (np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(11)) * 2.0**-53


def poisson_sample(count: int, rate: float) -> Indexes:
    """Takes each of `count` indexes with the chance `rate`, whatever becomes of the others."""
    parts = [
        first + np.flatnonzero(uniform(min(AT_ONCE, count - first)) < rate)
        for first in range(0, count, AT_ONCE)
    ]
    return np.concatenate([np.empty(0, np.intp), *parts])


def gaussian(count: int) -> NDArray[np.float64]:
    """Standard normal values, by Box and Muller's transform."""
    pairs = -(-count // 2)
    radii, angles = np.sqrt(-2 * np.log1p(-uniform(pairs))), 2 * math.pi * uniform(pairs)
    return np.concatenate([radii * np.cos(angles), radii * np.sin(angles)])[:count]


def noised(values: NDArray[np.floating], std: float) -> NDArray[np.float32]:
    """Adds in float64 and then rounds, which hides the gaps between the sampler's values."""
    flat, result = values.reshape(-1), np.empty(values.size, np.float32)
    for first in range(0, len(flat), AT_ONCE):
        part = flat[first : first + AT_ONCE]
        result[first : first + AT_ONCE] = part + std * gaussian(len(part))
    return result.reshape(values.shape)
