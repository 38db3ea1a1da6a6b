"""A mixture that has its routers, and leaves its experts' work to a pool."""

import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgefl_models.architectures.base import Runtime
from edgefl_models.architectures.moe import MixtureTransformer, MoELayer
from edgefl_models.package import ModelPackage
from edgefl_models.spec import ModelSpec
from edgefl_models.tasks import TASKS
from edgefl_models.tasks.heads.base import Network, with_head
from edgefl_models.training.trainer import Trainer

Rows = NDArray[np.float32]


class ExpertPool(Protocol):
    """The experts of every layer, on whichever devices they lie."""

    def reachable(self, layer: int) -> list[bool]:
        """For each of the layer's experts."""

    def forward(self, layer: int, counts: list[int], rows: Rows) -> tuple[int, Rows]:
        """The rows come expert by expert. Returns a ticket for `backward`, and their outputs."""

    def backward(self, ticket: int, gradient: Rows) -> Rows:
        """From the gradient of the outputs to that of the rows."""


class _Elsewhere(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, pool: ExpertPool, layer: int, counts: list[int]) -> Tensor:
        ctx.pool = pool
        ctx.ticket, outputs = pool.forward(layer, counts, rows.detach().cpu().numpy())
        return torch.from_numpy(outputs).to(rows.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        of_rows = ctx.pool.backward(ctx.ticket, gradient.cpu().numpy())
        return torch.from_numpy(of_rows).to(gradient.device), None, None, None


class PooledMixture(MoELayer):
    """An MoE layer whose experts are a pool's. With none in reach, it adds nothing."""

    def __init__(
        self, spec: ModelSpec, runtime: Runtime, pool: ExpertPool | None, layer: int
    ) -> None:
        super().__init__(spec, runtime, holds_experts=False)
        self._pool, self._layer, self._wanted_k = pool, layer, self.top_k

    def forward(self, x: Tensor) -> Tensor:
        self._reachable = self._pool.reachable(self._layer) if self._pool else []
        self.top_k = min(self._wanted_k, sum(self._reachable))
        return super().forward(x) if self.top_k else x * 0

    def _logits(self, x: Tensor) -> Tensor:
        lost = ~torch.tensor(self._reachable, device=x.device)
        return super()._logits(x).masked_fill(lost, -torch.inf)

    def _compute(self, batches: Sequence[Tensor]) -> Tensor:
        counts = [len(tokens) for tokens in batches]
        return _Elsewhere.apply(torch.cat([*batches]), self._pool, self._layer, counts)


def backbone_trainer(
    package: ModelPackage, pool: ExpertPool | None = None, **options: Any
) -> Trainer:
    """For a BackbonePackage. The options are the trainer's."""
    return Trainer(package, load=partial(_load, pool), **options)


def _load(pool: ExpertPool | None, folder: Path, spec: ModelSpec, runtime: Runtime) -> Network:
    task, layers = TASKS[spec.task], itertools.count()
    backbone = MixtureTransformer(
        spec, task.role, runtime, lambda: PooledMixture(spec, runtime, pool, next(layers))
    )
    return with_head(backbone, spec, runtime).to(runtime.device)
