"""MID (Zou et al., 2023): a noisy bottleneck, whose information the loss charges for."""

import torch
from torch import Tensor

from edgefl.privacy.defences.base import Defence
from edgefl.privacy.defences.noise import gaussian_like, spread

MOST_SIGNAL = 0.5  # as a share of the variance that is sent


class Bottleneck(Defence):
    """The strength weighs the information, in nats for each value, in the loss.

    A token's noise level is read from its own activations, so the device's layers learn which
    tokens the task can spare, and the model needs no layer for that.
    """

    def send(self, hidden: Tensor, ids: Tensor | None) -> Tensor:
        size, width = spread(hidden), hidden.shape[1]
        signs = 1 - 2 * (torch.arange(width, device=hidden.device) % 2)
        signal = MOST_SIGNAL * ((hidden * signs).sum(1) / (size * width**0.5)).sigmoid()[:, None]
        signal = signal.clamp(min=1e-8)
        # What a Gaussian channel of that quality can carry.
        self._penalty = self.strength * -0.5 * (-signal).log1p().mean()
        return signal.sqrt() * hidden + (1 - signal).sqrt() * size * gaussian_like(hidden)
