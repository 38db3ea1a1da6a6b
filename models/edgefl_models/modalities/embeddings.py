"""The first layers with which the built-in models turn numbers into tokens."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgefl_models.parameters import parameter
from edgefl_models.tuning import Tuning


class RowEmbedding(nn.Module):
    """An embedding of a vector, as a few tokens that are each a projection of all of it."""

    def __init__(self, shape: tuple[int, ...], width: int, tuning: Tuning) -> None:
        super().__init__()
        (columns,), self.tokens, self.width = shape, tuning.row_tokens, width
        std = tuning.input_gain / columns**0.5
        self.weight = parameter(columns, self.tokens * width, std=std, quantized=True)
        self.positions = parameter(self.tokens, width, std=tuning.position_std, quantized=True)

    def forward(self, values: Tensor) -> Tensor:
        return (values @ self.weight).view(-1, self.tokens, self.width) + self.positions


class PatchEmbedding(nn.Module):
    """An embedding of an array, as a token for each short patch along its first axis."""

    def __init__(self, shape: tuple[int, ...], width: int, tuning: Tuning) -> None:
        super().__init__()
        window, columns = shape[0], math.prod(shape[1:])
        readings = math.ceil(window / tuning.patches)
        self.tokens, self.patch = math.ceil(window / readings), readings * columns
        self.missing = self.tokens * readings - window
        std = tuning.input_gain / self.patch**0.5
        self.weight = parameter(self.patch, width, std=std, quantized=True)
        self.positions = parameter(self.tokens, width, std=tuning.position_std, quantized=True)

    def forward(self, values: Tensor) -> Tensor:
        if self.missing:
            values = F.pad(values, (0, 0) * (values.ndim - 2) + (0, self.missing))
        return values.reshape(-1, self.tokens, self.patch) @ self.weight + self.positions


class TrendEmbedding(PatchEmbedding):
    """Patches of a window, each with the whole window's trends added.

    A column's trends are its products with the first Legendre polynomials: its mean, its slope
    and so on. Patches alone would have to find a slow drift under each reading's noise.
    """

    def __init__(self, shape: tuple[int, ...], width: int, tuning: Tuning) -> None:
        super().__init__(shape, width, tuning)
        (window, columns), gains = shape, tuning.trend_gains
        polynomials = np.polynomial.legendre.legvander(np.linspace(-1, 1, window), len(gains) - 1)
        self.basis, self.gain = (polynomials * gains / window).T.tolist(), tuning.patch_gain
        std = tuning.input_gain / (len(gains) * columns) ** 0.5
        self.trends = parameter(len(gains) * columns, width, std=std, quantized=True)

    def forward(self, values: Tensor) -> Tensor:
        trends = (values.new_tensor(self.basis) @ values).flatten(1)
        return super().forward(values * self.gain) + (trends @ self.trends)[:, None]


class SpectrogramEmbedding(PatchEmbedding):
    """Patches of frames, each with half of both its neighbours.

    What tells sounds apart is small beside the volume, the microphone's colour and the noise
    floor. So it is magnified, and they are reduced. All was chosen on validation data.
    """

    RANGE = 2.5  # below the window's peak, which is 50 dB once standardized
    STEADY_GAIN = 0.2  # of each band's mean over the window
    SHAPE_GAIN = 4.0  # of a frame's bands about their mean

    def __init__(self, shape: tuple[int, ...], width: int, tuning: Tuning) -> None:
        super().__init__(shape, width, tuning)
        std = tuning.input_gain / (2 * self.patch) ** 0.5
        self.weight = parameter(2 * self.patch, width, std=std, quantized=True)
        self.volume = parameter(width)

    def forward(self, values: Tensor) -> Tensor:
        peak = values.amax((1, 2), keepdim=True)
        values = (values - peak + self.RANGE).relu()
        values = values - (1 - self.STEADY_GAIN) * values.mean(1, keepdim=True)
        values = self.SHAPE_GAIN * values - (self.SHAPE_GAIN - 1) * values.mean(2, keepdim=True)
        readings = self.patch // values.shape[-1]
        margins = readings // 2, self.missing + readings - readings // 2
        parts = F.pad(values, (0, 0, *margins)).reshape(-1, self.tokens + 1, self.patch)
        patches = torch.cat([parts[:, :-1], parts[:, 1:]], 2)
        return patches @ self.weight + self.positions + peak * self.volume


class TileEmbedding(nn.Module):
    """An embedding of a square picture, as a token for each square patch."""

    def __init__(self, shape: tuple[int, ...], width: int, tuning: Tuning) -> None:
        super().__init__()
        pixels, _, channels = shape
        self.side = max(2, math.ceil(pixels / math.isqrt(tuning.patches)))
        self.across = math.ceil(pixels / self.side)
        self.tokens, self.missing = self.across**2, self.across * self.side - pixels
        std = tuning.input_gain / (self.side**2 * channels) ** 0.5
        self.weight = parameter(self.side**2 * channels, width, std=std, quantized=True)
        self.positions = parameter(self.tokens, width, std=tuning.position_std, quantized=True)

    def forward(self, values: Tensor) -> Tensor:
        if self.missing:
            values = F.pad(values, (0, 0, 0, self.missing, 0, self.missing))
        return tiles(values, self.across, self.side) @ self.weight + self.positions


def tiles(pictures: Tensor, across: int, side: int) -> Tensor:
    """(B, pixels, pixels, 3) -> (B, across * across, side * side * 3), row by row."""
    grid = pictures.reshape(-1, across, side, across, side * 3).transpose(2, 3)
    return grid.reshape(-1, across * across, side * side * 3)
