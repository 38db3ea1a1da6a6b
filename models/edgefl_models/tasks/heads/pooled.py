"""Heads that give one answer for a whole input."""

import torch
import torch.nn.functional as F
from torch import Tensor

from edgefl_models.architectures.base import Backbone, Runtime
from edgefl_models.modalities import modality_of
from edgefl_models.spec import GRAPH_FILE, ModelSpec, Scaling
from edgefl_models.tasks.heads.base import Graph, Network, Readout, Tensors

# Scaled numbers are held within this, so that a sensor's error code cannot overflow a layer.
LARGEST_INPUT = 1e4


def scaled(values: Tensor, scaling: Scaling) -> Tensor:
    centre, spread = (
        torch.tensor(each, device=values.device) for each in (scaling.centre, scaling.spread)
    )
    values = torch.where(values.isnan(), 0.0, (values - centre) / spread)
    return values.clamp(-LARGEST_INPUT, LARGEST_INPUT)


class PooledNetwork(Network):
    """A network that pools an input's tokens into one vector, and answers from that."""

    def __init__(self, backbone: Backbone, spec: ModelSpec, runtime: Runtime) -> None:
        super().__init__(backbone, spec, runtime)
        self.head = Readout(backbone, self.outputs())

    def outputs(self) -> int:
        return 1

    def input_names(self) -> list[str]:
        return [*modality_of(self.spec).input_names]

    def forward(self, batch: Tensors) -> Tensor:
        return self.head(batch["features"] if "features" in batch else self.features(batch))

    def features(self, batch: Tensors) -> Tensor:
        if not (scaling := self.spec.input_scaling):
            return self.backbone.pool(self.encoded(batch), batch["mask"])
        if "hidden" in batch:
            return batch["hidden"].mean(1)
        return self.backbone.encode_numbers(scaled(batch["values"], scaling))


class Classifier(PooledNetwork):
    """A network with a logit for each label."""

    def outputs(self) -> int:
        return len(self.spec.labels)

    def graphs(self) -> dict[str, Graph]:
        return {GRAPH_FILE: Graph(lambda batch: [self(batch)], self.input_names(), ["logits"])}

    def loss(self, batch: Tensors) -> Tensor:
        smoothing = self.backbone.label_smoothing
        return F.cross_entropy(self(batch), batch["target"], label_smoothing=smoothing)


class Regressor(PooledNetwork):
    """A network that predicts one number. It learns it standardized."""

    def graphs(self) -> dict[str, Graph]:
        return {GRAPH_FILE: Graph(lambda batch: [self.value(batch)], self.input_names(), ["value"])}

    def value(self, batch: Tensors) -> Tensor:
        scaling = self.spec.target_scaling
        assert scaling is not None
        return self(batch)[:, 0] * scaling.spread[0] + scaling.centre[0]

    def loss(self, batch: Tensors) -> Tensor:
        scaling = self.spec.target_scaling
        assert scaling is not None
        target = (batch["target"] - scaling.centre[0]) / scaling.spread[0]
        return F.mse_loss(self(batch)[:, 0], target)
