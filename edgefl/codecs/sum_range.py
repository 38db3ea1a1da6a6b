"""Foresees a sum from the last one: its range, each tensor's scale, and the usual norm.

All that is carried from one round to the next are *notes*, which the gateway commits.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgefl.codecs.projection import Floats
from edgefl.codecs.sum_plan import LARGEST, LEVELS_AN_OCTAVE, SMALLEST, SumPlan
from edgefl.codecs.usual_norm import CLIP, kept_share, median_norm

RANGE = 4.5  # standard deviations of the sum that is expected
BITS_FOR_ONE = 3.2
WIDENING = 2.0
# A tensor's scale is this power of its part of the last sum, so that a tensor with a high
# learning rate does not drown the others in its rounding.
BALANCE = 0.75
WIDEST_LEVEL = 4 * LEVELS_AN_OCTAVE

# The first sums are hard to foresee. The first follows from the learning rate, and the second
# is the first on a fitted basis.
FIRST_SPARE_BITS = 2
FIRST_CLIPS = 8.0, 3.0
FIRST_SUMS = len(FIRST_CLIPS)
FITTED_GROWTH = 2.5
LEAST_DEVIATION = 2.0**-16  # of the reach, so that the way back from idle rounds is short

Notes = dict[str, float]


class Outline(NamedTuple):
    """What a plan has to fit."""

    names: Sequence[str]
    length: int
    bits: int
    devices: int
    reach: float


def bits_for(devices: int) -> int:
    """Every device adds its rounding error to the sum: half a bit for each doubling."""
    return max(4, math.ceil(BITS_FOR_ONE + math.log2(max(1, devices)) / 2))


def spare_bits(notes: Mapping[str, float]) -> int:
    return 0 if notes.get("sums") else FIRST_SPARE_BITS


def planned(outline: Outline, round_number: int, notes: Mapping[str, float]) -> SumPlan:
    """Deviations and the usual norm are noted for one number, as the length can change."""
    first, least = outline.reach, LEAST_DEVIATION * outline.reach
    sums, root = int(notes.get("sums", 0)), math.sqrt(outline.length)
    usual = max(least, notes.get("usual", first)) * root
    bound = usual * (CLIP if sums >= FIRST_SUMS else FIRST_CLIPS[sums])
    fewer = max(1.0, notes.get("devices", 0) / max(1, outline.devices))  # have a larger mean
    deviation = min(max(least, notes.get("deviation", first)) * math.sqrt(fewer), bound / root)
    spare = outline.bits - bits_for(outline.devices)  # half widen the range, and half refine it
    spacing = RANGE * deviation * 2 ** (spare / 2) / 2 ** (outline.bits - 1)
    sizes = (min(max(size, SMALLEST), LARGEST) for size in (spacing, deviation, usual, bound))
    levels = np.array([notes.get(f"level/{name}", 0) for name in outline.names], np.int8)
    return SumPlan._make([round_number, sums, outline.length, outline.bits, *sizes, levels])


def followed(
    plan: SumPlan,
    mean: NDArray[np.floating],
    parts: Mapping[str, Floats],
    counts: NDArray[np.integer],
    *,
    refits: bool,
) -> Notes:
    """After a good sum. `parts` are its coefficients, and `mean` is them as they travelled."""
    energies = np.array([np.square(part, dtype=np.float64).sum() for part in parts.values()])
    lengths = np.array([max(1, len(part)) for part in parts.values()])
    after, change = plan, 1.0
    if energies.any():
        relative = np.sqrt(energies / lengths / (energies.sum() / lengths.sum())).clip(SMALLEST)
        levels = np.rint(LEVELS_AN_OCTAVE * BALANCE * np.log2(relative))
        after = plan._replace(levels=levels.clip(-WIDEST_LEVEL, WIDEST_LEVEL).astype(np.int8))
        change = math.sqrt((energies / after.scales**2).sum() / (energies / plan.scales**2).sum())
    if refits and not plan.sums:
        change *= FITTED_GROWTH
    devices, median = int(counts.sum()), median_norm(counts, plan.usual)
    usual = median / math.sqrt(plan.length)
    # As if the usual device had not been clipped. A mean is seldom longer than the usual update,
    # or much shorter than a mean of unrelated ones.
    deviation = math.sqrt(np.square(mean).mean()) / kept_share(median, plan.bound)
    deviation = min(max(deviation, usual / (2 * math.sqrt(devices))), CLIP * usual)
    notes = _notes(after, list(parts), change * deviation, change * usual)
    return notes | {"sums": min(plan.sums + 1, FIRST_SUMS), "devices": devices}


def widened(plan: SumPlan, names: Sequence[str], counts: NDArray[np.integer]) -> Notes:
    """After a fault. The next range holds a sum of usual updates, even if they all agree."""
    median = median_norm(counts, plan.usual)
    usual = median / math.sqrt(plan.length)
    return _notes(plan, names, max(WIDENING * plan.deviation, usual), usual)


def _notes(plan: SumPlan, names: Sequence[str], deviation: float, usual: float) -> Notes:
    levels = {f"level/{name}": float(level) for name, level in zip(names, plan.levels, strict=True)}
    return {"sums": plan.sums, "deviation": deviation, "usual": usual} | levels
