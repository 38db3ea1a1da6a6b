"""Which rows belong together, and who gets them. An owner is a small number for each row."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.integer]


class Units(NamedTuple):
    """Rows that stay together: each row's unit, and each unit's size and class."""

    of_row: Integers
    sizes: Integers
    classes: Integers

    def by_class(self, random: np.random.Generator) -> list[Integers]:
        shuffled = random.permutation(len(self.sizes))
        ordered = shuffled[np.argsort(self.classes[shuffled], kind="stable")]
        return list(np.split(ordered, np.flatnonzero(np.diff(self.classes[ordered])) + 1))


def units_of(keys: Integers, classes: Integers) -> Units:
    _, first, of_row, sizes = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    return Units(of_row, sizes, classes[first].astype(np.int64))


def stretches(classes: Integers, gaps: Sequence[int], window: int, at_least: int) -> Integers:
    """Cuts sensor readings into at least so many stretches, of whole windows if they can be."""
    changes = classes[1:] != classes[:-1]
    edges = sorted({0, *(np.flatnonzero(changes) + 1), *gaps, len(classes)})
    length = max(1, len(classes) // (at_least * window)) * window
    starts = np.zeros(len(classes), np.int32)
    for start, end in pairwise(edges):
        starts[start : max(start + 1, end - window + 1) : length] = 1
    return np.cumsum(starts)


def held_out(units: Units, share: float, random: np.random.Generator) -> Integers:
    """1 for about `share` of the rows of each class. Every class keeps a unit to train on."""
    owners = np.zeros(len(units.sizes), np.int8)
    owed = 0.0
    for members in units.by_class(random):
        sizes = units.sizes[members]
        owed += share * sizes.sum()
        count = min(int(np.searchsorted(np.cumsum(sizes) - sizes / 2, owed)), len(members) - 1)
        owners[members[:count]] = 1
        owed -= sizes[:count].sum()
    return owners[units.of_row]


def latest(units: Units, times: NDArray[np.floating], share: float) -> Integers:
    """1 for the last `share` of the rows. Where classes came one after another, of each class."""
    starts = np.full(len(units.sizes), np.inf)
    np.minimum.at(starts, units.of_row, times)
    order = np.argsort(starts, kind="stable")
    owners = np.zeros(len(order), np.int8)

    def hold(members: Integers) -> None:
        sizes = units.sizes[members]
        is_late = np.cumsum(sizes) - sizes / 2 > (1 - share) * sizes.sum()
        owners[members] = is_late & (np.arange(len(members)) > 0)

    hold(order)
    early, late = (set(units.classes[owners == side].tolist()) for side in (0, 1))
    if not late <= early or len(late) < min(len(early), 1 + len(early) // 2):
        for label in early | late:
            hold(order[units.classes[order] == label])
    return owners[units.of_row]


def iid_owners(units: Units, devices: int, random: np.random.Generator) -> Integers:
    order = np.concatenate(units.by_class(random))
    owners = np.empty(len(order), np.int32)
    owners[order] = np.arange(len(order)) % devices
    return owners[units.of_row]


def dirichlet_owners(
    units: Units, devices: int, alpha: float, random: np.random.Generator
) -> Integers:
    """Each class is shared out in proportions drawn from a Dirichlet distribution."""
    owners = np.empty(len(units.sizes), np.int32)
    for members in units.by_class(random):
        edges = np.cumsum(random.dirichlet(np.full(devices, alpha)))[:-1]
        owners[members] = np.searchsorted(edges, (np.arange(len(members)) + 0.5) / len(members))
    counts = np.bincount(owners, minlength=devices)
    for empty in np.flatnonzero(counts == 0):
        richest = counts.argmax()
        owners[np.argmax(owners == richest)] = empty
        counts[richest] -= 1
    return owners[units.of_row]


def text_parts(text: str, shares: NDArray[np.floating]) -> list[str]:
    """Contiguous parts, cut at the ends of lines or, in a text of few lines, between words."""
    separator = "\n" if text.count("\n") >= 10 * len(shares) else " "
    cuts = [0]
    for edge in np.cumsum(shares)[:-1]:
        wanted = int(edge * len(text))
        cuts.append(text.find(separator, max(wanted, cuts[-1])) + 1 or wanted)
    return [text[start:end] for start, end in pairwise([*cuts, len(text)])]
