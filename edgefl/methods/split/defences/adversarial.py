"""Adversarial training: the device's layers learn to defeat an inverter that keeps learning too."""

import torch
import torch.nn.functional as F
from torch import Tensor

from edgefl.methods.split.defences.base import Defence
from edgefl.methods.split.defences.lexicon import TokenEmbeddings

MEMORY = 0.8  # of earlier batches, at each step
RIDGE = 0.1


class Adversarial(Defence):
    """A loss that rewards defeating an inverter. The strength is its weight.

    The inverter is linear, so it is solved for at each step, and has nothing to keep past a round.
    """

    def __init__(self, strength: float, lexicon: TokenEmbeddings) -> None:
        super().__init__(strength, lexicon)
        self._moments: Tensor | None = None

    def send(self, hidden: Tensor, ids: Tensor | None) -> Tensor:
        if hidden.requires_grad and ids is not None:
            seen, wanted = (x - x.mean(0) for x in (hidden, self.lexicon.look_up(ids)))
            latest = seen.detach().T @ torch.cat([seen.detach(), wanted], dim=1)
            if self._moments is not None:
                guesses = seen @ _inverter(self._moments)
                self._penalty = self.strength * F.cosine_similarity(guesses, wanted).square().mean()
                latest += MEMORY * self._moments
            self._moments = latest
        return hidden


def _inverter(moments: Tensor) -> Tensor:
    gram, cross = moments.chunk(2, dim=1)
    ridge = RIDGE * gram.diagonal().mean() + 1e-12
    return torch.linalg.solve(gram + ridge * torch.eye(len(gram), device=gram.device), cross)
