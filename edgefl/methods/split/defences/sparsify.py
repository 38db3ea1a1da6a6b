"""Sparsification of activations and gradients."""

import torch
from torch import Tensor

from edgefl.methods.split.defences.base import Defence


class Sparsify(Defence):
    """Top-k sparsification. The strength is the share of a token's values that become 0."""

    def send(self, hidden: Tensor, ids: Tensor | None) -> Tensor:
        return self._largest(hidden)

    def gradient(self, gradient: Tensor) -> Tensor:
        return self._largest(gradient)

    def _largest(self, x: Tensor) -> Tensor:
        count = max(1, round((1 - self.strength) * x.shape[-1]))
        kept = x.detach().abs().topk(count, sorted=False).indices
        return torch.zeros_like(x).scatter(-1, kept, x.gather(-1, kept))
