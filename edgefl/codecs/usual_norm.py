"""How a device clips itself, and how the gateway follows the fleet's usual norm from a sum.

Each device counts itself in one of a few bins, by the power of two between its norm and the
usual one. The first bin is for those that send no change. The summed counts of the others give
the next median, and name no device.
"""

import math

import numpy as np
from numpy.typing import NDArray

CLIP = 2.0  # times the usual norm
BINS = 20


def kept_share(norm: float, bound: float) -> float:
    """The further an update is past the bound, the shorter it ends up: it is likelier wrong."""
    return (bound / norm) ** 4 if norm > bound else 1.0


def counted(norm: float, usual: float) -> NDArray[np.int64]:
    """One device's counts."""
    place = min(max(math.frexp(norm / usual)[1] - 1 + BINS // 2, 1), BINS - 1) if norm else 0
    return (np.arange(BINS) == place).astype(np.int64)


def median_norm(counts: NDArray[np.integer], usual: float) -> float:
    """Within its bin, the norms are taken to be spread evenly on a logarithmic scale."""
    counts = np.concatenate([[0], counts[1:]])
    if not counts.any():
        return usual
    below, half = np.cumsum(counts) - counts, int(counts.sum()) / 2
    place = int(np.flatnonzero((below < half) & (counts > 0))[-1])
    return usual * 2.0 ** (place - BINS // 2 + float((half - below[place]) / counts[place]))
