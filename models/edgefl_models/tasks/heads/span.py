"""The head that marks where an answer starts and ends."""

import torch
import torch.nn.functional as F
from torch import Tensor

from edgefl_models.architectures.base import Backbone, Runtime
from edgefl_models.spec import GRAPH_FILE, ModelSpec
from edgefl_models.tasks.heads.base import Graph, Network, Readout, Tensors


class SpanFinder(Network):
    """A network that scores each token as an answer's first, and as its last."""

    def __init__(self, backbone: Backbone, spec: ModelSpec, runtime: Runtime) -> None:
        super().__init__(backbone, spec, runtime)
        self.head = Readout(backbone, 2)

    def forward(self, batch: Tensors) -> list[Tensor]:
        logits = self.head(self.encoded(batch))
        return [logits[:, :, 0], logits[:, :, 1]]  # (B, L) each

    def graphs(self) -> dict[str, Graph]:
        outputs = ["start_logits", "end_logits"]
        return {GRAPH_FILE: Graph(self, ["ids", "mask", "segments"], outputs)}

    def loss(self, batch: Tensors) -> Tensor:
        logits = torch.stack(self(batch), dim=-1)  # (B, L, 2)
        logits = logits.masked_fill(~batch["in_context"].unsqueeze(-1), -torch.inf)
        return F.cross_entropy(logits, batch["target"])

    def largest_row(self) -> Tensors:
        row = super().largest_row()
        return {
            **row,
            "segments": row["ids"],
            "in_context": row["mask"],
            "target": row["ids"][:, :2],
        }
