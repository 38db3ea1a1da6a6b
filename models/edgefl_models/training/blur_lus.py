"""DP-BLUR-LUS's local steps (Cheng et al., 2022): they leave the gateway less to clip.

BLUR adds penalty / 2 * max(0, |update|^2 - bound^2) to the loss. LUS keeps, of each tensor's
update, the values that matter most to the loss.
"""

import math
from dataclasses import dataclass

import numpy as np

from edgefl_models.training.local_update import LocalRound, LocalUpdate
from edgefl_models.weights import Weights


@dataclass(frozen=True)
class BlurLus(LocalUpdate):
    """Local steps with a penalty on updates longer than `bound`, and a sparsified result."""

    bound: float
    penalty: float = 0.4
    keep: float = 0.3

    def gradient(self, local: LocalRound) -> float:
        loss = super().gradient(local)
        drift = local.drift()
        if math.hypot(*(float(each.norm()) for each in drift.values())) > self.bound:
            local.add_to_gradient(drift, self.penalty)
        return loss

    def result(self, local: LocalRound) -> Weights:
        trained = super().result(local)
        local.backward(next(local.batches))
        for name, weight in local.network.trainable().items():
            first, slope = local.first[name], weight.grad
            worth = np.abs((trained[name] - first) * (0 if slope is None else slope.cpu().numpy()))
            dropped = worth.size - math.ceil(self.keep * worth.size)
            least_useful = np.argpartition(worth, dropped, axis=None)[:dropped]
            trained[name].flat[least_useful] = first.flat[least_useful]
            weight.grad = None
        return trained
