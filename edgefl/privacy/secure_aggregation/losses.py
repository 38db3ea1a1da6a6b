"""A device's training loss, as one more number under the masks."""

import numpy as np

from edgefl.codecs.ring import Numbers, Ring

LARGEST_LOSS = 128


def _units(size: int) -> int:
    return (2**31 - 1) // (LARGEST_LOSS * size)


def with_loss(ring: Ring) -> Ring:
    return Ring((*ring.runs, (1, 32)))


def append_loss(numbers: Numbers, loss: float, size: int) -> Numbers:
    whole = round(max(-LARGEST_LOSS, min(LARGEST_LOSS, loss)) * _units(size))
    return np.append(numbers, np.int32(whole).view(np.uint32))


def mean_loss(total: Numbers, count: int, size: int) -> float:
    return int(total[-1].view(np.int32)) / (_units(size) * count)
