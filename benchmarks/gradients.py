"""Compares one step of a model that is spread over several parties with the whole model's."""

import numpy as np

from edgefl_models.examples import Examples
from edgefl_models.training.trainer import Trainer
from edgefl_models.weights import Weights

TOLERANCE = 1e-5

Step = tuple[float, Weights]  # the loss and the gradients


def first_step(trainer: Trainer, weights: Weights, examples: Examples, seed: int) -> Step:
    local = trainer.begin_round(weights, examples, seed)
    loss = local.backward(next(local.batches))
    held = local.network.trainable().items()
    return loss, {name: each.grad.cpu().numpy() for name, each in held if each.grad is not None}


def gaps_between(spread: Step, unspread: Step) -> dict[str, float]:
    """The largest of each kind. The relative one is of a tensor's largest gradient."""
    (loss, ours), (whole_loss, whole) = spread, unspread
    gaps = {name: float(np.abs(ours[name] - whole[name]).max()) for name in whole}
    sizes = {name: max(float(np.abs(whole[name]).max()), TOLERANCE) for name in whole}
    return {
        "loss": abs(loss - whole_loss),
        "gradients": float(np.max([*gaps.values()])),
        "gradients_relative": float(np.max([gaps[name] / sizes[name] for name in whole])),
    }
