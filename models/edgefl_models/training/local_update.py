"""How a device takes a round's steps. Importing this does not import torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from edgefl_models.examples import Batch, Examples
from edgefl_models.plugins import HasTables, Registry
from edgefl_models.weights import Weights

if TYPE_CHECKING:
    from torch import Tensor

    from edgefl_models.tasks.heads.base import Network
    from edgefl_models.training.frozen_features import FrozenFeatures
    from edgefl_models.training.optimizer import QuantizedAdam


class LocalRound(NamedTuple):
    """One round of training on one device: all that a LocalUpdate has to work with."""

    network: Network  # holds the weights as quantized
    optimizer: QuantizedAdam  # holds them exactly
    first: Weights  # as the round began
    examples: Examples
    batches: Iterator[Batch]  # endless
    backward: Callable[[Batch], float]  # adds a batch's gradient to the network's; gives its loss
    random: np.random.Generator
    features: FrozenFeatures

    def drift(self) -> dict[str, Tensor]:
        """How far each exact weight has moved in this round, in new tensors."""
        exact = self.optimizer.exact()
        return {name: now - now.new_tensor(self.first[name]) for name, now in exact.items()}

    def add_to_gradient(self, terms: dict[str, Tensor], factor: float) -> None:
        """Adds `factor` times each term to its weight's gradient. It overwrites the terms."""
        from edgefl_models.parameters import recipe_of

        for name, weight in self.network.trainable().items():
            if recipe_of(weight).measured:
                continue
            term = terms[name].mul_(factor)
            weight.grad = term if weight.grad is None else weight.grad.add_(term)


class LocalUpdate:
    """The way a device takes its local steps. This base class is plain mini-batch training.

    A plugin subclasses it. Its module should import torch only inside its methods, as it is also
    loaded to check job files and on devices that only serve.
    """

    @classmethod
    def from_job(cls, job: HasTables) -> LocalUpdate:
        """Builds it with the job's settings."""
        return cls()

    def gradient(self, local: LocalRound) -> float:
        """Leaves the next step's gradient in the network, and returns the loss."""
        return local.backward(next(local.batches))

    def result(self, local: LocalRound) -> Weights:
        """The weights that the round ends with, after its last step."""
        return local.optimizer.weights()


LOCAL_UPDATES: Registry[type[LocalUpdate]] = Registry("edgefl.local_updates", "train.update")
