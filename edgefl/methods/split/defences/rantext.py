"""RanText (Tong et al., 2023): a token's place goes to one within a random distance of it."""

import torch.nn.functional as F
from torch import Tensor

from edgefl.methods.split.defences.replacement import Replacement

LONGEST_LIST = 1000


class RanText(Replacement):
    def candidates(self, distances: Tensor) -> tuple[Tensor, Tensor]:
        return self.nearest(distances, LONGEST_LIST)

    def chances(self, distances: Tensor, epsilon: float) -> Tensor:
        """Summed over the lists that a radius, the size of a Laplace draw, can make."""
        relative = distances / distances[:, -1:].clamp(min=1e-12)
        reaches = (-epsilon * relative).exp()  # the chance that the list has this candidate
        ends_here = reaches - F.pad(reaches[:, 1:], (0, 1))
        weights = (-epsilon / 2 * relative).exp()
        return weights * (ends_here / weights.cumsum(1)).flip(1).cumsum(1).flip(1)
