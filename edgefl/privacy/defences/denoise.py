"""Split-and-Denoise (Mai et al., 2024): the device adds noise, and takes it out of the answer."""

import torch.nn.functional as F
from torch import Tensor

from edgefl.privacy.defences.base import Defence
from edgefl.privacy.defences.noise import gaussian_like, spread


class SplitAndDenoise(Defence):
    """The strength is the size of the noise over that of the signal."""

    def send(self, hidden: Tensor, ids: Tensor | None) -> Tensor:
        # Metric privacy's noise: any direction, and a length that is Gamma(W, 1) / W.
        length = (gaussian_like(hidden).square() + gaussian_like(hidden).square()).mean(1) / 2
        size = spread(hidden) * hidden.shape[1] ** 0.5
        noise = F.normalize(gaussian_like(hidden)) * length[:, None] * self.strength * size
        sent = F.normalize(hidden + noise) * size
        self._change = sent - hidden
        return sent

    def receive(self, hidden: Tensor) -> Tensor:
        """A body adds to what it is given, so to first order the noise comes back as it went."""
        return hidden - self._change
