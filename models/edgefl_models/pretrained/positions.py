"""Which tokens attend to which, and how the families tell them apart by position."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from edgefl_models.backbones.base import Packing
from edgefl_models.pretrained.layout import Layout

SHORTEST_IN_GROUP = 0.6  # as a share of the group's longest row


class Group(NamedTuple):
    """Rows that attention pads to one length. A bias broadcasts to (B, heads, L, keys)."""

    packing: Packing
    bias: Tensor | None  # None: plainly causal, for which torch skips half the work
    rotation: tuple[Tensor, Tensor] | None
    memory_bias: Tensor | None

    @property
    def tokens(self) -> int:
        packing = self.packing
        return packing.rows * packing.length if packing.real is None else len(packing.real)


def group_by_length(mask: Tensor) -> tuple[Packing, list[Tensor]]:
    """A packing that puts rows of like length side by side, and the mask of each such group."""
    rows, length = mask.shape
    lengths, order = mask.sum(1).sort(descending=True, stable=True)
    packing, ordered = Packing(rows, length, None), mask[order]
    packing.real = (order[:, None] * length + torch.arange(length, device=mask.device))[ordered]
    masks, first = [], 0
    while first < rows and (longest := int(lengths[first])):
        last = int((lengths >= SHORTEST_IN_GROUP * longest).sum())
        masks.append(ordered[first:last, :longest])
        first = last
    return packing, masks


def hiding(visible: Tensor) -> Tensor:
    return (visible.float() - 1) * 1e30


def rotation(positions: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Cosines and signed sines, each (L, head width)."""
    half = layout.head_width // 2
    speeds = [layout.rotary_base ** (-index / half) for index in range(half)]
    both_ways = torch.tensor([-speed for speed in speeds] + speeds, device=positions.device)
    angles = positions.float().unsqueeze(1) * both_ways
    return angles.cos(), angles.sin()


def distance_buckets(layout: Layout, causal: bool) -> list[int]:
    """T5's bucket for each offset of key from query, from -max_distance to max_distance."""
    buckets = layout.buckets if causal else layout.buckets // 2
    exact = buckets // 2

    def bucket(distance: int) -> int:
        if distance < exact:
            return distance
        share = math.log(distance / exact) / math.log(layout.max_distance / exact)
        return min(exact + int(share * (buckets - exact) + 1e-9), buckets - 1)

    behind = [bucket(distance) for distance in range(layout.max_distance, -1, -1)]
    return behind + [0 if causal else buckets + one for one in behind[-2::-1]]
