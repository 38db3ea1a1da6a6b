"""Asks every expert of a mixture about made-up inputs, with gradients for those inputs only."""

import torch
from torch import Tensor, nn
from torch.func import functional_call

from edgefl.methods.one_shot.model.reference import load_trunk
from edgefl_models.architectures.pretrained.backbone import PretrainedBackbone
from edgefl_models.heads.base import Network, Tensors
from edgefl_models.mixture_layout import Mixture

EMBEDDING = "backbone.embedding"


class _GivenRows(nn.Module):
    """Stands in for a pretrained model's embedding."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.rows = rows

    def look_up(self, ids: Tensor) -> Tensor:
        return self.rows[ids]


class Panel:
    """A batch of text holds `tokens`, (B, L, V), whose product with an embedding is the input."""

    def __init__(self, network: Network, mixture: Mixture) -> None:
        self.width = network.backbone.width
        self._network = load_trunk(network, mixture.trunk).requires_grad_(False)
        self._experts = [
            {name: torch.from_numpy(tensor) for name, tensor in mixture.expert(index).items()}
            for index in range(mixture.size)
        ]
        self._frozen_table: Tensor | None = None
        if isinstance(backbone := network.backbone, PretrainedBackbone):
            self._frozen_table = backbone.tokens.look_up(torch.arange(backbone.tokens.shape[0]))

    @torch.no_grad()
    def features(self, batch: Tensors) -> Tensor:
        return self._network.features(batch)

    def log_chances(self, batch: Tensors) -> Tensor:
        """(B, E, K)."""
        ask = self._ask_of_text if "tokens" in batch else self._ask
        return torch.stack(ask(batch), 1).log_softmax(2)

    def _ask(self, batch: Tensors) -> list[Tensor]:
        return [functional_call(self._network, expert, (batch,)) for expert in self._experts]

    def _ask_of_text(self, batch: Tensors) -> list[Tensor]:
        """Each position gets a row of its own in a table that takes the embedding's place."""
        network, tokens = self._network, batch["tokens"].flatten(0, 1)
        batch = {**batch, "ids": torch.arange(len(tokens)).view_as(batch["ids"])}
        if self._frozen_table is None:
            return [
                functional_call(network, expert | {EMBEDDING: tokens @ expert[EMBEDDING]}, (batch,))
                for expert in self._experts
            ]
        own = network.backbone.tokens
        network.backbone.tokens = _GivenRows(tokens @ self._frozen_table)
        try:
            return self._ask(batch)
        finally:
            network.backbone.tokens = own
