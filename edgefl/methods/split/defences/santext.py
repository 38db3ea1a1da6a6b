"""SanText (Yue et al., 2021): any token may take a token's place, a near one more likely."""

import torch
from torch import Tensor

from edgefl.methods.split.defences.replacement import Replacement


class SanText(Replacement):
    def candidates(self, distances: Tensor) -> tuple[Tensor, Tensor]:
        ids = torch.arange(distances.shape[1], device=distances.device)
        return distances, ids.expand_as(distances)

    def chances(self, distances: Tensor, epsilon: float) -> Tensor:
        return (-epsilon / 2 * distances).softmax(1)
