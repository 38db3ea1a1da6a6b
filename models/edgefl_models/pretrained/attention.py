"""Attention over packed tokens, with the ways in which the families encode positions."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgefl_models.backbones.base import Packing
from edgefl_models.pretrained.layout import Layout
from edgefl_models.pretrained.matrices import Holding, Matrix


class Batch(NamedTuple):
    """What all layers of one pass share. A bias broadcasts to (B, heads, L, keys)."""

    packing: Packing
    bias: Tensor
    rotation: tuple[Tensor, Tensor] | None = None
    memory_bias: Tensor | None = None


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


class _Attention(nn.Module):
    def __init__(self, layout: Layout, holding: Holding) -> None:
        super().__init__()
        self.layout, self.runtime = layout, holding.runtime
        self.scale = layout.head_width**-0.5 if layout.scaled_attention else 1.0
        self.inner = layout.heads * layout.head_width
        self.output = Matrix(self.inner, layout.width, holding, bias=layout.biases, adapted=True)

    def heads(self, x: Tensor, packing: Packing, *counts: int) -> list[Tensor]:
        """(T, all heads * head width) -> for each count, (B, count, L, head width)."""
        x = packing.unpack(x.view(-1, sum(counts), self.layout.head_width))
        return [part.transpose(1, 2) for part in x.split(list(counts), dim=2)]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, packing: Packing) -> Tensor:
        sharing = self.layout.heads // self.layout.key_heads
        if not self.runtime.exporting:
            mixed = functional.scaled_dot_product_attention(
                q, k, v, bias, scale=self.scale, enable_gqa=sharing > 1
            )
        elif sharing == 1:
            mixed = (q @ k.transpose(2, 3) * self.scale + bias).softmax(-1) @ v
        else:
            q = q.reshape(packing.rows, -1, sharing, packing.length, self.layout.head_width)
            scores = q @ k.transpose(2, 3).unsqueeze(2) * self.scale + bias
            mixed = (scores.softmax(-1) @ v.unsqueeze(2)).flatten(1, 2)
        mixed = mixed.transpose(1, 2).reshape(-1, self.inner)
        return self.output(mixed if packing.real is None else mixed.index_select(0, packing.real))


class SelfAttention(_Attention):
    def __init__(self, layout: Layout, holding: Holding) -> None:
        super().__init__(layout, holding)
        outputs = self.inner + 2 * layout.key_heads * layout.head_width
        self.inputs = Matrix(layout.width, outputs, holding, bias=layout.biases, adapted=True)

    def forward(self, x: Tensor, batch: Batch, past: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        counts = (self.layout.heads, self.layout.key_heads, self.layout.key_heads)
        q, k, v = self.heads(self.inputs(x), batch.packing, *counts)
        if batch.rotation is not None:
            q, k = self._rotate(q, *batch.rotation), self._rotate(k, *batch.rotation)
            v = v.contiguous()  # a view would keep the unrotated queries and keys alive
        if past:
            k, v = torch.cat([past[0], k], dim=2), torch.cat([past[1], v], dim=2)
        return self.attend(q, k, v, batch.bias, batch.packing), [k, v] if past else []

    def _rotate(self, x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        first, second = x.split([self.layout.head_width // 2] * 2, dim=3)
        return x * cosines + torch.cat([second, first], dim=3) * sines


class CrossAttention(_Attention):
    def __init__(self, layout: Layout, holding: Holding) -> None:
        super().__init__(layout, holding)
        self.query = Matrix(layout.width, self.inner, holding, adapted=True)
        self.memory = Matrix(layout.width, 2 * self.inner, holding, adapted=True)

    def remember(self, encoded: Tensor, packing: Packing) -> list[Tensor]:
        return self.heads(self.memory(encoded), packing, self.layout.heads, self.layout.heads)

    def forward(self, x: Tensor, batch: Batch, memory: list[Tensor]) -> Tensor:
        assert batch.memory_bias is not None
        (q,) = self.heads(self.query(x), batch.packing, self.layout.heads)
        return self.attend(q, memory[0], memory[1], batch.memory_bias, batch.packing)
