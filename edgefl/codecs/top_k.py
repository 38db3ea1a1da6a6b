"""Finds the largest values of a model without sorting or copying it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgefl.codecs.payload import finite

SAMPLE = 1 << 16
BLOCK = 1 << 16  # values scanned at a time, so that the temporaries stay in the cache
SMALLEST = np.finfo(np.float32).tiny  # zeros and subnormals are never worth sending

Found = tuple[NDArray[np.int64], NDArray[np.float32]]


def largest(tensors: Sequence[NDArray[np.float32]], count: int) -> Found:
    """Rising positions, in the flat tensors laid end to end, and the values there.

    There are `count` of them, or fewer if the rest are zeros. Of tied values the first win.
    """
    floor = _floor(tensors, count)
    positions, values = _at_least(tensors, floor)
    if len(values) < count and floor > SMALLEST:
        positions, values = _at_least(tensors, SMALLEST)
    if len(values) <= count:
        return positions, values
    sizes = np.abs(values)
    threshold = np.partition(sizes, -count)[-count]
    kept = sizes > threshold
    kept[np.flatnonzero(sizes == threshold)[: count - np.count_nonzero(kept)]] = True
    return positions[kept], values[kept]


def sampling_stride(total: int, wanted: int) -> int:
    """Shares no factor with the usual widths of a row."""
    return 6 * (total // wanted // 6) + 1


def _floor(tensors: Sequence[NDArray[np.float32]], count: int) -> np.float32:
    """A size that, going by a sample, a little more than `count` values reach."""
    stride = sampling_stride(sum(map(len, tensors)), SAMPLE)
    sample = finite(np.abs(np.concatenate([tensor[::stride] for tensor in tensors])))
    expected = count / stride
    rank = int(expected + 5 * expected**0.5) + len(tensors) + 1
    if rank >= len(sample):
        return SMALLEST
    return max(np.partition(sample, -rank)[-rank], SMALLEST)


def _at_least(tensors: Sequence[NDArray[np.float32]], floor: np.float32) -> Found:
    positions, values = [], []
    offset = 0
    for tensor in tensors:
        for start in range(0, len(tensor), BLOCK):
            block = tensor[start : start + BLOCK]
            # Written as "not below" so that a NaN is picked up, and refused with the infinities.
            found = np.flatnonzero(~(np.abs(block) < floor))
            positions.append(found + (offset + start))
            values.append(block[found])
        offset += len(tensor)
    return np.concatenate(positions), finite(np.concatenate(values))
