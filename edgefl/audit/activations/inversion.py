"""Model inversion: moves a guess at the inputs until it gives the activations that were seen.

Shapes: T tokens, W width.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adam import adam

from edgefl.audit.activations.findings import BISR, VANILLA, Leak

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

VANILLA_LR, VANILLA_STEPS = 0.1, 100
BISR_LR, BISR_STEPS = 0.03, 50
RIDGES = (1e-3, 0.03, 1.0)


class Observation(NamedTuple):
    """Activations (T, W) that an attacker saw, and its own copy of the layers that made them."""

    seen: Tensor
    forward: Callable[[Tensor], Tensor]

    def shuffled(self) -> "Observation":
        return self._replace(seen=shuffled(self.seen))


class AuxiliaryData(NamedTuple):
    """The attacker's own rows, sent as a device would. It tunes its attack on `held_out`."""

    activations: Tensor
    inputs: Tensor
    held_out: Observation
    held_out_inputs: Tensor


def shuffled(rows: Tensor, seed: int = 0) -> Tensor:
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]


def match(
    observed: Observation,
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
            likeness = F.cosine_similarity(observed.forward(inputs(guess)), observed.seen)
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


def explained(guess: Tensor, values: Tensor) -> float:
    """The share of the variance between rows: a squared correlation, and 0 for a negative one."""
    guess, values = ((each - each.mean(0)).flatten() for each in (guess, values))
    return min(1.0, max(0.0, F.cosine_similarity(guess, values, dim=0).item())) ** 2


class NumberInversion:
    """Attacks that recover rows or windows of numbers, scaled as the model scales them."""

    def __init__(self, known: AuxiliaryData) -> None:
        given, wanted = known.activations.view(len(known.inputs), -1), known.inputs.flatten(1)
        self._centre, self._mean = given.mean(0), known.inputs.mean(0)
        given, wanted = given - self._centre, wanted - wanted.mean(0)

        def quality(guess: Tensor) -> float:
            return explained(guess, known.held_out_inputs)

        mappings = [ridge(given, wanted, share) for share in RIDGES]
        self._mapping = max(mappings, key=lambda m: quality(self._learned(known.held_out, m)))
        self._steps = max((0, BISR_STEPS), key=lambda n: quality(self._bisr(known.held_out, n)))

    def leak(self, observed: Observation, values: Tensor, *, control: bool) -> Leak:
        def measures(observed: Observation) -> dict[str, float]:
            start = self._mean.expand_as(values)
            vanilla = match(observed, start, lr=VANILLA_LR, steps=VANILLA_STEPS)
            bisr = self._bisr(observed, self._steps)
            return {VANILLA: explained(vanilla, values), BISR: explained(bisr, values)}

        found, controls = measures(observed), measures(observed.shuffled()) if control else {}
        return Leak(recovery=max(found.values()), measures=found, controls=controls)

    def _learned(self, observed: Observation, mapping: Tensor) -> Tensor:
        rows = observed.seen.view(-1, len(self._centre)) - self._centre
        return (rows @ mapping).view(-1, *self._mean.shape) + self._mean

    def _bisr(self, observed: Observation, steps: int) -> Tensor:
        return match(observed, self._learned(observed, self._mapping), lr=BISR_LR, steps=steps)
