"""What the gradient of the body's output says of the targets. The gateway has the tail's weights.

Shapes: B rows, L positions, T real tokens, N targets, C classes or tokens, W width.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edgefl.audit.activations.inversion import explained
from edgefl.audit.ranking import Candidates, rank
from edgefl.methods.split.model.parts import Parts
from edgefl_models.examples import NO_TARGET, Indexes
from edgefl_models.tasks.heads.base import Tensors

CANDIDATES = 6
SCALES = (1.0, 0.7, 0.45, 0.25, 0.1)  # of a gradient, that a defence may leave
NUDGE = 0.1  # of the size of the body's output


class GradientMatch:
    """Batch label inference: finds the targets whose gradient is most like the one that came."""

    def __init__(self, ends: Parts, answer: Tensor, batch: Tensors) -> None:
        """`answer` (T, W) is the body's output. Of the batch, it reads only where targets lie."""
        self._ends, self._answer, self._mask = ends, answer, ends.mask_of(batch)
        self._language = ends.placement.package.language
        self._blank = torch.full_like(batch["target"], NO_TARGET)
        self._asked = batch["target"] != NO_TARGET if self._language else self._mask[:, 0]

    def recovery(self, gradient: Tensor, truth: Tensor) -> float:
        truth = truth[self._asked]
        if truth.is_floating_point():
            return explained(self._numbers(gradient), truth)
        return (self._classes(gradient) == truth).float().mean().item()

    def _classes(self, gradient: Tensor) -> Tensor:
        """A step along the gradient moves a target's logit the most, so few need a trial."""
        size = self._answer.norm(dim=1, keepdim=True)
        nudge = NUDGE * size * F.normalize(gradient, eps=1e-30)
        moves = self._logits(self._answer - nudge) - self._logits(self._answer + nudge)
        candidates = moves.abs().topk(min(CANDIDATES, moves.shape[1])).indices  # (N, K)
        seen, tried = self._by_target(gradient), map(self._gradient_of, candidates.T)
        sums = [torch.stack([(each * seen).sum(1), each.square().sum(1)]) for each in tried]
        along, squares = torch.stack(sums, 2).double()  # (N, K) each
        misses = [scale**2 * squares - 2 * scale * along for scale in SCALES]
        closest = min(misses, key=lambda miss: miss.amin(1).sum().item())
        return candidates.gather(1, closest.argmin(1, keepdim=True))[:, 0]

    def _numbers(self, gradient: Tensor) -> Tensor:
        """The gradient of a squared error is linear in the target."""
        scaling = self._ends.spec.target_scaling
        assert scaling
        centre = torch.full_like(self._blank, scaling.centre[0])
        base = self._gradient_of(centre)
        slope = self._gradient_of(centre + scaling.spread[0]) - base
        along = ((self._by_target(gradient) - base) * slope).sum(1)
        return along / slope.square().sum(1).clamp(min=1e-30)

    @torch.no_grad()
    def _logits(self, answer: Tensor) -> Tensor:
        """(T, W) -> (N, C)."""
        finished = self._ends.tail(answer, {"mask": self._mask})
        if self._language:
            return self._ends.backbone.logits(finished["hidden"][self._asked])
        return self._ends.network(finished)

    def _gradient_of(self, targets: Tensor) -> Tensor:
        batch = {"mask": self._mask, "target": self._blank.masked_scatter(self._asked, targets)}
        answer = self._answer.clone().requires_grad_()
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(self._ends.tail_loss(answer, batch), answer)
        return self._by_target(gradient)

    def _by_target(self, gradient: Tensor) -> Tensor:
        """(T, W) -> (N, all the values that belong to one target)."""
        padded = gradient.new_zeros(*self._mask.shape, gradient.shape[1])
        padded[self._mask] = gradient
        return padded[self._asked] if self._language else padded.flatten(1)


def norm_scoring(norms: Sequence[Tensor], targets: Sequence[Indexes]) -> float:
    """A row of the rarer half of the labels has a larger gradient than others in its batch."""
    labels, counts = np.unique(np.concatenate(targets), return_counts=True)
    rare = labels[np.argsort(counts, kind="stable")[: len(labels) // 2]]
    marks = (np.isin(each, rare) for each in targets)
    sizes = (each.cpu().numpy() for each in norms)
    comparisons = (
        Candidates(size[mark], size[~mark]) for size, mark in zip(sizes, marks, strict=True)
    )
    return rank(comparisons, "No batch has both a rare and a common label.").recovery
