"""Who masks with whom: each place on a ring, with those nearest on both sides."""

import math
from collections.abc import Iterable

import numpy as np

MIN_REACH = 20


def group_of(place: int, size: int) -> list[int]:
    """The place and its neighbours, in order. Up to 73 places, that is all of them.

    Wide enough that losing 30% of a fleet at random leaves every group its majority.
    """
    reach = MIN_REACH + math.ceil(2.5 * math.log2(size))
    return sorted({(place + step) % size for step in range(-reach, reach + 1)})


def majority(size: int) -> int:
    """The shares that rebuild a secret. Two majorities of a group always overlap."""
    return len(group_of(0, size)) // 2 + 1


def to_bitmap(places: Iterable[int], size: int) -> bytes:
    marks = np.zeros(size, bool)
    marks[list(places)] = True
    return np.packbits(marks).tobytes()


def from_bitmap(bitmap: bytes, size: int) -> set[int]:
    return set(np.flatnonzero(np.unpackbits(np.frombuffer(bitmap, np.uint8))[:size]).tolist())
