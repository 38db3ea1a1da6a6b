"""How a round's steps get their gradients. Differential privacy has other ways than the plain."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from edgefl_models.examples import Batch, Examples
from edgefl_models.heads.base import Network
from edgefl_models.training.frozen_features import FrozenFeatures
from edgefl_models.training.optimizer import QuantizedAdam
from edgefl_models.weights import Weights


class LocalRound(NamedTuple):
    """`backward` adds a batch's gradient to the network's, and returns its loss."""

    network: Network
    optimizer: QuantizedAdam
    first: Weights
    examples: Examples
    batches: Iterator[Batch]
    backward: Callable[[Batch], float]
    random: np.random.Generator
    features: FrozenFeatures


class LocalUpdate:
    def gradient(self, local: LocalRound) -> float:
        """Leaves the next step's gradient in the network, and returns the loss."""
        return local.backward(next(local.batches))

    def result(self, local: LocalRound) -> Weights:
        return local.optimizer.weights()
