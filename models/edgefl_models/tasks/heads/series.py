"""Heads that predict a series' own rows, each with a linear path beside the backbone."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from edgefl_models.architectures.base import Backbone, Runtime
from edgefl_models.modalities import modality_of
from edgefl_models.parameters import parameter
from edgefl_models.spec import GRAPH_FILE, ModelSpec
from edgefl_models.tasks.anomaly import recent_rows
from edgefl_models.tasks.heads.base import Graph, Network, Readout, Tensors
from edgefl_models.tasks.heads.pooled import FITTED_GAIN, scaled, without_value
from edgefl_models.tasks.thresholds import SIGNS

LARGEST_READING = 1e15  # its square is still a float32
# In scaled units. Without them, a column that never varies would have no bounds on its signs.
SMALLEST_SIGN_SPREAD = 0.02
SMALLEST_ROUGHNESS = 0.1
# For 10, 50 and 90%. An interval holds about two points less of later rows than of its own.
FITTED_QUANTILES = (0.09, 0.5, 0.91)
FARTHEST_FUTURE = 20.0  # in a window's spreads, of which a flat one has none
BOUNDS_SHARE = 0.5
BACKBONE_SHARE = 0.1  # the linear path learns first, and the backbone corrects it


def _filled(values: Tensor, present: Tensor) -> Tensor:
    """(B, rows, columns), with the mean of its column in the window in each empty cell."""
    values = torch.where(present, values, 0.0)
    count = present.to(values.dtype).sum(1, keepdim=True).clamp(min=1)
    return torch.where(present, values, values.sum(1, keepdim=True) / count)


class SurpriseNetwork(Network):
    """A network that predicts a window's recent rows from those before them.

    Its graph gives each column's signs of a fault, standardized by what is usual in the fleet.
    """

    def __init__(self, backbone: Backbone, spec: ModelSpec, runtime: Runtime) -> None:
        super().__init__(backbone, spec, runtime)
        window, self.columns = modality_of(spec).shape
        self.recent = recent_rows(window)
        self.head = Readout(backbone, self.recent * self.columns)
        self.linear = parameter(self.columns, self.recent, window - self.recent, quantized=True)
        self.sign_centre = parameter(len(SIGNS) * self.columns)
        self.sign_log_spread = parameter(len(SIGNS) * self.columns)

    def graphs(self) -> dict[str, Graph]:
        def outputs(batch: Tensors) -> list[Tensor]:
            signs, loss = self._signs_and_loss(batch["values"])
            return [self._standardized(signs)[0], loss]

        return {GRAPH_FILE: Graph(outputs, ["values"], ["signs", "loss"])}

    def loss(self, batch: Tensors) -> Tensor:
        signs, loss = self._signs_and_loss(batch["values"])
        standard, log_spread = self._standardized(signs.detach())
        is_whole = ~batch["values"].isnan().flatten(1).any(1, keepdim=True)
        misfit = ((standard.square() / 2 + log_spread) * is_whole).mean()
        return loss.mean() + without_value(misfit)

    def _signs_and_loss(self, values: Tensor) -> tuple[Tensor, Tensor]:
        assert self.spec.input_scaling
        present = ~values.isnan()
        x = _filled(scaled(values, self.spec.input_scaling), present)  # (B, window, C)
        earlier, recent = x[:, : -self.recent], x[:, -self.recent :]
        features = self.backbone.encode_numbers(F.pad(earlier, (0, 0, 0, self.recent)))
        expected = (self.linear @ earlier.permute(2, 1, 0)).permute(2, 1, 0)  # (B, recent, C)
        correction = self.head(features).view(-1, self.recent, self.columns)
        errors = (recent - expected - BACKBONE_SHARE * correction) * present[:, -self.recent :]
        roughness = (errors[:, 1:] - errors[:, :-1]).square().mean(1).sqrt()
        signs = {
            "level": recent.mean(1),
            "mean error": errors.mean(1),
            "last error": errors[:, -1],
            "roughness": (roughness + SMALLEST_ROUGHNESS).log(),
        }
        # Huber's loss: an unnoticed fault among the rows must not outweigh all the others.
        within = errors.abs().clamp(max=2)
        loss = (within * (2 * errors.abs() - within)).mean((1, 2))
        return torch.cat([signs[name] for name in SIGNS], 1), loss

    def _standardized(self, signs: Tensor) -> tuple[Tensor, Tensor]:
        log_spread = (FITTED_GAIN * self.sign_log_spread).clamp(max=-math.log(SMALLEST_SIGN_SPREAD))
        spread = log_spread.exp() + SMALLEST_SIGN_SPREAD
        return (signs - FITTED_GAIN * self.sign_centre) / spread, spread.log()


class Forecaster(Network):
    """A network that forecasts each column by itself, from its window's shape.

    The window's own level and spread are taken out before, and put back after (RevIN).
    """

    def __init__(self, backbone: Backbone, spec: ModelSpec, runtime: Runtime) -> None:
        super().__init__(backbone, spec, runtime)
        assert spec.data.horizon
        (self.window, self.columns), self.horizon = modality_of(spec).shape, spec.data.horizon
        self.head = Readout(backbone, len(FITTED_QUANTILES) * self.horizon)
        self.linear = parameter(self.horizon, self.window, quantized=True)

    def graphs(self) -> dict[str, Graph]:
        return {GRAPH_FILE: Graph(lambda batch: [self(batch)], ["values"], ["quantiles"])}

    def forward(self, batch: Tensors) -> Tensor:
        """(B, window, C) -> (B, 3, horizon, C), in the data's units."""
        quantiles, level, spread = self._standardized(batch["values"])
        return quantiles * spread[:, None] + level[:, None]

    def loss(self, batch: Tensors) -> Tensor:
        """The pinball loss, whose minimum is at each quantile.

        The median's errors count as the score counts them. The bounds' count alike in every
        window, or calm windows would be given too narrow an interval.
        """
        assert self.spec.input_scaling
        quantiles, level, spread = self._standardized(batch["values"])
        true = ((batch["target"] - level) / spread).clamp(-FARTHEST_FUTURE, FARTHEST_FUTURE)
        errors, levels = true[:, None] - quantiles, true.new_tensor(FITTED_QUANTILES)[:, None, None]
        lower, middle, upper = torch.maximum(levels * errors, (levels - 1) * errors).unbind(1)
        weights = spread / spread.new_tensor(self.spec.input_scaling.spread)
        return (weights * middle).mean() + BOUNDS_SHARE * (lower + upper).mean()

    def _standardized(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The quantiles in each window's own units, and its level and spread, (B, 1, C)."""
        x = _filled(values.clamp(-LARGEST_READING, LARGEST_READING), ~values.isnan())
        level = x.mean(1, keepdim=True)
        spread = ((x - level).square().mean(1, keepdim=True) + 1e-30).sqrt()
        shape = ((x - level) / spread).transpose(1, 2).reshape(-1, self.window)  # (B * C, window)
        features = self.backbone.encode_numbers(shape[..., None])
        below, correction, above = self.head(features).view(-1, 3, self.horizon).unbind(1)
        middle = F.linear(shape, self.linear) + BACKBONE_SHARE * correction
        bounds = middle.detach() - F.softplus(below), middle.detach() + F.softplus(above)
        quantiles = torch.stack([bounds[0], middle, bounds[1]], 1)
        return quantiles.view(-1, self.columns, 3, self.horizon).permute(0, 2, 3, 1), level, spread

    def largest_row(self) -> Tensors:
        future = np.zeros((1, self.horizon, self.columns), np.float32)
        return super().largest_row() | self.tensors({"target": future})
