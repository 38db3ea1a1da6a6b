"""What travels beside a device's numbers, and whether a sum of them can be trusted.

The checks find accidents: masks that do not cancel, a damaged vector, a range that was too
narrow. A device that lies can pass them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgefl.codecs.ring import Numbers, Ring
from edgefl.codecs.sum_plan import MOST_BITS, SumPlan
from edgefl.codecs.usual_norm import BINS

CHECKSUMS = 16
COUNT_BITS = 22
MOST_BYTES = math.ceil((CHECKSUMS * MOST_BITS + BINS * COUNT_BITS) / 8)
NARROWEST_RANGE = 2.0  # in standard deviations; one value in twenty then wraps

DAMAGED = "the sum fails its checksum"
WRAPPED = "the sum has outgrown its range"
IMPOSSIBLE = "the sum is larger than clipped updates can give"


class Checked(NamedTuple):
    """A sum's numbers and its counts of norms. The counts are all zero if they mean nothing."""

    numbers: NDArray[np.int32]
    counts: NDArray[np.int32]
    fault: str


def ring_of(plan: SumPlan) -> Ring:
    return Ring(((plan.length, plan.bits), (CHECKSUMS, plan.bits), (BINS, COUNT_BITS)))


def packed(numbers: NDArray[np.float64], counts: NDArray[np.int64], plan: SumPlan) -> bytes:
    wrapped = np.mod(numbers, 2.0**plan.bits).astype(np.int64)
    vector = np.concatenate([wrapped, _checksums(wrapped, plan.bits), counts])
    return ring_of(plan).pack(vector.astype(np.uint32))


def checked(total: Numbers, plan: SumPlan, weights: Sequence[float]) -> Checked:
    numbers, checksums, counts = ring_of(plan).signed(total)
    adds_up = np.array_equal(_checksums(numbers, plan.bits), checksums % 2**plan.bits)
    if not adds_up or counts.min() < 0 or counts.sum() != len(weights):
        return Checked(numbers, np.zeros_like(counts), DAMAGED)
    # Read as angles, normal values have a mean cosine that tells their spread even if they wrap.
    cosine = np.cos(numbers * np.float32(2 * math.pi / 2**plan.bits)).mean(dtype=np.float64)
    if cosine < math.exp(-((math.pi / NARROWEST_RANGE) ** 2) / 2):
        return Checked(numbers, counts, WRAPPED)
    rounding = math.sqrt(len(weights) * plan.length)  # twice its largest standard deviation
    longest = 1.001 * sum(weights) * plan.bound / plan.spacing + rounding
    too_long = np.square(numbers, dtype=np.float64).sum() > longest**2
    return Checked(numbers, counts, IMPOSSIBLE if too_long else "")


def _checksums(numbers: NDArray[np.integer], bits: int) -> NDArray[np.int64]:
    """They are linear, so those of a sum are the sums of the devices' own."""
    columns = np.pad(numbers, (0, -len(numbers) % CHECKSUMS)).reshape(-1, CHECKSUMS)
    return columns.sum(axis=0, dtype=np.int64) % 2**bits
