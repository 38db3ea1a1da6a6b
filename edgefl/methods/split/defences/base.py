"""What the defences share. Their noise is the system's: a gateway could subtract a seed's."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgefl.methods.split.defences.lexicon import TokenEmbeddings
from edgefl.methods.split.model.guard import Guard
from edgefl_models.training.system_random import gaussian, uniform


class Defence(Guard):
    """A Guard with a strength. It adds no weights to the model, and stores nothing."""

    def __init__(self, strength: float, lexicon: TokenEmbeddings) -> None:
        self.strength, self.lexicon = strength, lexicon
        self._penalty: Tensor | float = 0.0

    def penalty(self) -> Tensor | float:
        penalty, self._penalty = self._penalty, 0.0
        return penalty


def gaussian_like(x: Tensor) -> Tensor:
    return _shaped(gaussian(x.numel()), x)


def laplace_like(x: Tensor) -> Tensor:
    """With a standard deviation of 1."""
    whole, fraction = np.divmod(2 * uniform(x.numel()), 1)
    return _shaped((2 * whole - 1) * np.log1p(-fraction) / np.sqrt(2), x)


def spread(x: Tensor) -> Tensor:
    """The root mean square of all values, which strengths are relative to."""
    return x.detach().square().mean().sqrt().clamp(min=1e-20)


def _shaped(values: NDArray[np.float64], like: Tensor) -> Tensor:
    return torch.from_numpy(values).to(like).view(like.shape)
