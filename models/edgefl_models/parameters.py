"""Trainable torch tensors that know how they start, learn and are stored."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Recipe:
    """How a trainable tensor starts, learns and is stored."""

    std: float = 0.0
    fill: float = 0.0
    quantized: bool = False  # held in train.bits, scaled along its last axis
    lr_scale: float = 1.0
    as_built: bool = False  # starts from the values that its module gave it
    measured: bool = False  # its module writes it, and no gradient may move it


def parameter(
    *shape: int, std: float = 0.0, fill: float = 0.0, quantized: bool = False, lr_scale: float = 1.0
) -> nn.Parameter:
    """A trainable tensor of zeros. The job's seed fills it with `fill` plus noise of size `std`."""
    tensor = nn.Parameter(torch.zeros(shape))
    tensor.recipe = Recipe(std, fill, quantized, lr_scale)  # type: ignore[attr-defined]
    return tensor


def recipe_of(tensor: Tensor) -> Recipe:
    return getattr(tensor, "recipe", Recipe())
