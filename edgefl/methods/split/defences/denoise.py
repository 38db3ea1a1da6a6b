"""Split-and-Denoise (Mai et al., 2024): the device adds noise, and takes it out of the answer."""

import torch.nn.functional as F
from torch import Tensor

from edgefl.methods.split.defences.base import Defence, gaussian_like, spread


class SplitAndDenoise(Defence):
    """Noise that the device later removes. The strength is its size over the signal's.

    The denoiser is linear and fitted to each answer, so the model needs no layer for it.
    """

    def send(self, hidden: Tensor, ids: Tensor | None) -> Tensor:
        # Metric privacy's noise: any direction, and a length that is Gamma(W, 1) / W.
        length = (gaussian_like(hidden).square() + gaussian_like(hidden).square()).mean(1) / 2
        size = spread(hidden) * hidden.shape[1] ** 0.5
        self._noise = F.normalize(gaussian_like(hidden)) * length[:, None] * self.strength * size
        sent = F.normalize(hidden + self._noise) * size
        self._change = sent - hidden
        return sent

    def receive(self, hidden: Tensor) -> Tensor:
        """The share of the noise that came back is the share of the change to undo."""
        came, went = ((each.detach() * self._noise).sum() for each in (hidden, self._change))
        return hidden - (came / went).nan_to_num().clamp(0, 1) * self._change
