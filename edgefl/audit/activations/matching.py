"""Moves a guess at the inputs until it gives the activations that were seen.

Shapes: T tokens, W width.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adam import adam

MIN_STEPS, STEPS_A_CHECK = 50, 25
MIN_GAIN = 0.002  # in mean cosine, from one check to the next
_ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": True,
}


class Sight(NamedTuple):
    """`seen` is (T, W). `forward` is the attacker's copy of the layers, from inputs to the same."""

    seen: Tensor
    forward: Callable[[Tensor], Tensor]

    def shuffled(self) -> "Sight":
        return self._replace(seen=shuffled(self.seen))


class Known(NamedTuple):
    """The attacker's own rows, sent as a device would. It tunes on `rehearsal`, kept apart."""

    activations: Tensor
    inputs: Tensor
    rehearsal: Sight
    rehearsal_inputs: Tensor


def shuffled(rows: Tensor, seed: int = 0) -> Tensor:
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]


def match(
    sight: Sight,
    start: Tensor,
    *,
    lr: float,
    steps: int,
    inputs: Callable[[Tensor], Tensor] = lambda guess: guess,
) -> Tensor:
    """By cosine, as defences rescale what they send. Ends early once the match stops improving."""
    guess, before = start.clone().requires_grad_(), -math.inf
    mean, square, count = torch.zeros_like(guess), torch.zeros_like(guess), start.new_zeros(())
    for step in range(steps):
        with torch.enable_grad():
            likeness = F.cosine_similarity(sight.forward(inputs(guess)), sight.seen)
            (slope,) = torch.autograd.grad(likeness.sum(), guess)
        # The function, as the optimizer classes import a compiler.
        adam([guess.detach()], [slope], [mean], [square], [], [count], lr=lr, **_ADAM)
        if step >= MIN_STEPS and step % STEPS_A_CHECK == 0:
            if (now := likeness.mean().item()) < before + MIN_GAIN:
                break
            before = now
    return guess.detach()


def ridge(given: Tensor, wanted: Tensor, share: float) -> Tensor:
    """The matrix that takes centred rows to centred rows. `share` is of their mean variance."""
    gram = given.T @ given
    gram.diagonal().add_(share * gram.diagonal().mean() + 1e-12)
    return torch.linalg.solve(gram, given.T @ wanted)
