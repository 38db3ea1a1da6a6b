"""MID (Zou et al., 2023): a noisy bottleneck, whose information the loss charges for."""

import torch
from torch import Tensor

from edgefl.methods.split.defences.base import Defence, gaussian_like, spread

MAX_SIGNAL = 0.9  # as a share of the variance that is sent
FIRST_GATE = 1.0


class Bottleneck(Defence):
    """An information bottleneck. The strength weighs its nats for each value in the loss.

    A token's noise level is read from its own activations, so the device's layers learn which
    tokens the task can spare, and the model needs no layer for that.
    """

    def send(self, hidden: Tensor, ids: Tensor | None) -> Tensor:
        size, width = spread(hidden), hidden.shape[1]
        signs = 1 - 2 * (torch.arange(width, device=hidden.device) % 2)
        gate = FIRST_GATE + (hidden * signs).sum(1, keepdim=True) / (size * width**0.5)
        signal = (MAX_SIGNAL * gate.sigmoid()).clamp(min=1e-8)
        # What a Gaussian channel of that quality can carry.
        self._penalty = self.strength * -0.5 * (-signal).log1p().mean()
        channel = signal.sqrt() * hidden + (1 - signal).sqrt() * size * gaussian_like(hidden)
        # The best linear estimate from the channel: a spared token fades, and misleads no layer.
        return signal.sqrt() * channel
