"""Stands where the network does, and keeps what reaches the gateway."""

from collections.abc import Callable

import torch
from torch import Tensor

from edgefl.methods.split.model.guard import Guard
from edgefl.methods.split.model.remote_part import Remote
from edgefl.wire.tensors import Matrix
from edgefl_models.heads.base import Tensors


class Tap:
    """A Remote. `carry` is what the wire does to a matrix. All but `norms` are of the last pass."""

    answer: Tensor
    gradient: Tensor
    labels: Tensors

    def __init__(self, remote: Remote, carry: Callable[[Matrix], Matrix]) -> None:
        self._remote, self._carry = remote, carry
        self.norms: list[Tensor] = []  # for each pass, of each row's gradient

    def carried(self, x: Tensor) -> Tensor:
        return torch.from_numpy(self._carry(x.detach().cpu().numpy())).to(x.device)

    def forward(self, x: Tensor, mask: Tensor, share: float) -> Tensor:
        self._mask = mask
        self.answer = self.carried(self._remote.forward(self.carried(x), mask, share))
        return self.answer.clone()

    def backward(self, dy: Tensor) -> Tensor:
        self.gradient = self.carried(dy)
        by_row = self.gradient.new_zeros(len(self._mask), dy.shape[1])
        self.norms.append(
            by_row.index_add_(0, self._mask.nonzero()[:, 0], self.gradient).norm(dim=1)
        )
        return self.carried(self._remote.backward(self.gradient))

    def finish(
        self, x: Tensor, mask: Tensor, labels: Tensors, share: float
    ) -> tuple[float, Tensor]:
        self.labels = labels
        loss, dx = self._remote.finish(self.carried(x), mask, labels, share)
        return loss, self.carried(dx)

    def step(self) -> None:
        self._remote.step()


class Wired(Guard):
    """For predictions, which pass no Remote: a guard, with the wire's rounding behind it."""

    def __init__(self, guard: Guard, tap: Tap) -> None:
        self._guard, self._carried = guard, tap.carried

    def tokens(self, ids: Tensor) -> Tensor:
        return self._guard.tokens(ids)

    def send(self, hidden: Tensor, ids: Tensor | None) -> Tensor:
        return self._carried(self._guard.send(hidden, ids))

    def receive(self, hidden: Tensor) -> Tensor:
        return self._guard.receive(self._carried(hidden))
