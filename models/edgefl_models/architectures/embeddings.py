"""How the built-in models turn numbers into tokens."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from edgefl_models.architectures.base import parameter
from edgefl_models.training.defaults import Tuning


class RowTokens(nn.Module):
    """Each token is its own learned view of the whole row."""

    def __init__(self, columns: int, width: int, tuning: Tuning) -> None:
        super().__init__()
        self.tokens, self.width = tuning.row_tokens, width
        std = tuning.input_gain / columns**0.5
        self.weight = parameter(columns, self.tokens * width, std=std, quantized=True)
        self.positions = parameter(self.tokens, width, std=tuning.position_std, quantized=True)

    def forward(self, values: Tensor) -> Tensor:
        return (values @ self.weight).view(-1, self.tokens, self.width) + self.positions


class PatchTokens(nn.Module):
    """Each token is a short stretch of the window."""

    def __init__(self, window: int, columns: int, width: int, tuning: Tuning) -> None:
        super().__init__()
        readings = math.ceil(window / tuning.patches)
        self.tokens, self.patch = math.ceil(window / readings), readings * columns
        self.missing = self.tokens * readings - window
        std = tuning.input_gain / self.patch**0.5
        self.weight = parameter(self.patch, width, std=std, quantized=True)
        self.positions = parameter(self.tokens, width, std=tuning.position_std, quantized=True)

    def forward(self, values: Tensor) -> Tensor:
        if self.missing:
            values = F.pad(values, (0, 0, 0, self.missing))
        return values.reshape(-1, self.tokens, self.patch) @ self.weight + self.positions
