"""The built-in Transformer, with a sparse mixture of experts as each feed-forward layer."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgefl_models.architectures import transformer
from edgefl_models.architectures.base import Backbone, Runtime
from edgefl_models.errors import EdgeflError
from edgefl_models.modalities import modality_of
from edgefl_models.parameters import parameter
from edgefl_models.spec import ModelSpec, Role


def prepare(folder: Path, spec: ModelSpec, role: Role, texts: Callable[[], list[str]]) -> ModelSpec:
    model = spec.model
    if model.top_k > model.experts:
        raise EdgeflError(
            f"model.top_k is {model.top_k}. Make it at most model.experts, {model.experts}."
        )
    return transformer.prepare_for(load, folder, spec, role, texts)


def load(folder: Path, spec: ModelSpec, role: Role, runtime: Runtime) -> Backbone:
    return MixtureTransformer(spec, role, runtime, lambda: MoELayer(spec, runtime))


def expert_output(tokens: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.gelu(tokens @ up.T) @ down.T


class MoELayer(nn.Module):
    """A sparse MoE layer. Each token goes to its top k experts, and no other computes it."""

    def __init__(self, spec: ModelSpec, runtime: Runtime, holds_experts: bool = True) -> None:
        super().__init__()
        model, tuned = spec.model, modality_of(spec).tuning
        self.experts, self.top_k, self.width = model.experts, model.top_k, model.width
        self.runtime = runtime
        width, hidden = model.width, tuned.expert_feed_forward * model.width
        up_std, down_std = tuned.inner_gain / width**0.5, tuned.output_gain / hidden**0.5
        self.router = parameter(model.experts, width, std=tuned.router_std)
        if holds_experts:
            self.up = parameter(model.experts, hidden, width, std=up_std, quantized=True)
            self.down = parameter(model.experts, width, hidden, std=down_std, quantized=True)
        self.imbalance: Tensor | float = 0.0
        self.counts = [0] * model.experts

    def forward(self, x: Tensor) -> Tensor:
        chances = self._logits(x).softmax(-1)  # (T, E)
        gates, chosen = chances.topk(self.top_k)  # (T, k)
        if self.top_k > 1:  # a lone gate, scaled to 1, would give the router no gradient
            gates = gates / gates.sum(-1, keepdim=True)
        order, batches = self._dispatch(x, chosen.flatten())
        outputs = self._compute(batches)
        if not self.runtime.exporting:
            self._note_load(chances, [len(tokens) for tokens in batches])
        places = order.scatter(0, order, torch.arange(order.shape[0], device=x.device))
        outputs = outputs.index_select(0, places).view(-1, self.top_k, self.width)
        return (outputs * gates.unsqueeze(-1)).sum(1)

    def _logits(self, x: Tensor) -> Tensor:
        return F.linear(x, self.router)

    def _compute(self, batches: Sequence[Tensor]) -> Tensor:
        experts = zip(batches, self.up.unbind(), self.down.unbind(), strict=True)
        return torch.cat([expert_output(*each) for each in experts])

    def _dispatch(self, x: Tensor, chosen: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """Sorts the T * k choices by expert, and gathers each expert's tokens."""
        if self.runtime.exporting:  # a graph cannot split by sizes that are Python numbers
            members = [(chosen == expert).nonzero()[:, 0] for expert in range(self.experts)]
            return torch.cat(members), [x.index_select(0, each // self.top_k) for each in members]
        order, sizes = chosen.argsort(stable=True), chosen.bincount(minlength=self.experts)
        return order, x.index_select(0, order // self.top_k).split(sizes.tolist())

    def _note_load(self, chances: Tensor, counts: list[int]) -> None:
        if self.training:  # the Switch Transformer's loss, which is 1 for an even load
            shares = chances.new_tensor(counts) / sum(counts)
            self.imbalance = self.experts * (shares * chances.mean(0)).sum()
        else:
            self.counts = [old + new for old, new in zip(self.counts, counts, strict=True)]


class MixtureTransformer(transformer.Transformer):
    """A Transformer that adds up its MoE layers' balancing losses and loads."""

    def penalty(self) -> Tensor | float:
        mixtures = self._mixtures()
        total = sum(mixture.imbalance for mixture in mixtures)
        for mixture in mixtures:
            mixture.imbalance = 0.0
        return self.tuning.balance * total / self.depth

    def take_expert_counts(self) -> list[list[int]]:
        counts = [mixture.counts for mixture in self._mixtures()]
        for mixture in self._mixtures():
            mixture.counts = [0] * mixture.experts
        return counts

    def _mixtures(self) -> list[MoELayer]:
        return [module for module in self.modules() if isinstance(module, MoELayer)]
