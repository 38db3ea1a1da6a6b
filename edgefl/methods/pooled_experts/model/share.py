"""The experts that one process holds: their outputs, their gradients and their steps."""

from collections.abc import Callable, Iterable, Mapping

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from edgefl.methods.pooled_experts.model.layout import MATRICES, BackbonePackage, Expert
from edgefl.methods.pooled_experts.model.routing import Rows
from edgefl_models.architectures.base import Backbone, Runtime, best_device
from edgefl_models.architectures.moe import expert_output
from edgefl_models.modalities import modality_of
from edgefl_models.parameters import parameter
from edgefl_models.tasks.heads.base import Network
from edgefl_models.training.adam_state import STATE_PREFIXES
from edgefl_models.training.optimizer import QuantizedAdam
from edgefl_models.weights import Weights


def _name(expert: Expert, matrix: str) -> str:
    return f"{matrix}_{expert.layer}_{expert.number}"


class LocalExperts:
    """The experts that one device holds, with their optimizer.

    Gradients add up until `step` or `discard`. `load` gives first weights, or a `state`.
    """

    def __init__(
        self,
        package: BackbonePackage,
        experts: Iterable[Expert],
        load: Callable[[Expert], Weights],
    ) -> None:
        self.experts = frozenset(experts)
        self._device = best_device()
        tuned, holder, stored = modality_of(package.spec).tuning, Backbone(), []
        weights: Weights = {}
        holder.weight_decay, holder.adam = tuned.weight_decay, tuned.adam
        self._network = Network(holder, package.spec, Runtime(device=self._device))
        for expert in sorted(self.experts):
            weights |= {_name(expert, key): values for key, values in load(expert).items()}
            for matrix, stack in package.stacks[expert.layer].items():
                stored.append(replace(stack, name=_name(expert, matrix), shape=stack.shape[1:]))
                self._network.register_parameter(stored[-1].name, parameter(*stack.shape[1:]))
        self._network.to(self._device)
        spec = replace(package.spec, parameters=tuple(stored))
        self._optimizer = QuantizedAdam(self._network, spec, weights)
        assert package.spec.train.lr
        self._lr, self._tuning = package.spec.train.lr, tuned
        self._passes: dict[int, tuple[Tensor, Tensor]] = {}

    def waiting_rows(self, ticket: int | None = None) -> int:
        """Of one forward pass, or of all, that no backward pass has followed yet."""
        passes = self._passes.items()
        return sum(len(rows) for each, (rows, _) in passes if ticket in (None, each))

    def forward(self, ticket: int, counts: Mapping[Expert, int], rows: Rows) -> Rows:
        inputs = torch.from_numpy(rows).to(self._device).requires_grad_()
        with torch.enable_grad():  # it may be called from within another graph's function
            batches = zip(counts, inputs.split(list(counts.values())), strict=True)
            outputs = torch.cat([expert_output(x, *self._matrices(each)) for each, x in batches])
        self._passes[ticket] = inputs, outputs
        return outputs.detach().cpu().numpy()

    def backward(self, ticket: int, gradient: Rows) -> Rows:
        inputs, outputs = self._passes.pop(ticket)
        outputs.backward(torch.from_numpy(gradient).to(self._device))
        assert inputs.grad is not None
        return inputs.grad.cpu().numpy()

    def step(self, progress: float) -> bool:
        """Whether anything moved; an overflow moves nothing. `progress` is the job's, 0 to 1."""
        gradients = [each.grad for each in self._network.parameters() if each.grad is not None]
        sound = bool(gradients) and bool(torch.stack([g.sum() for g in gradients]).isfinite().all())
        if sound:
            self._optimizer.step(self._lr * self._tuning.lr_factor(progress))
        self.discard()
        return sound

    def discard(self) -> None:
        self._passes.clear()
        self._network.zero_grad()

    def states(self) -> dict[Expert, Weights]:
        """Each expert's weights, with Adam's state. They change with the next step."""
        state, keys = self._optimizer.state(), [p + m for p in STATE_PREFIXES for m in MATRICES]
        return {each: {key: state[_name(each, key)] for key in keys} for each in self.experts}

    def gradients(self, expert: Expert) -> Weights:
        return {
            matrix: (torch.zeros_like(held) if held.grad is None else held.grad).cpu().numpy()
            for matrix, held in zip(MATRICES, self._matrices(expert), strict=True)
        }

    def _matrices(self, expert: Expert) -> list[nn.Parameter]:
        return [self._network.get_parameter(_name(expert, matrix)) for matrix in MATRICES]
