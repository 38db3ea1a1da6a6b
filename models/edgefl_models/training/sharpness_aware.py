"""DP-FedSAM's local steps (Shi et al., 2023): they seek flat minima, which bear noise better."""

from dataclasses import dataclass

import torch

from edgefl_models.training.local_update import LocalRound, LocalUpdate


@dataclass(frozen=True)
class SharpnessAware(LocalUpdate):
    """Local steps that take each gradient `radius` uphill, which doubles their work."""

    radius: float = 0.5

    def gradient(self, local: LocalRound) -> float:
        batch = next(local.batches)
        loss = local.backward(batch)
        slopes = {w: w.grad for w in local.network.trainable().values() if w.grad is not None}
        with torch.no_grad():
            norm = torch.stack([slope.norm() for slope in slopes.values()]).norm().clamp(min=1e-12)
            for weight, slope in slopes.items():
                uphill = weight + slope * (self.radius / norm)
                slope.copy_(weight)  # its memory now keeps the way back
                weight.copy_(uphill)
                weight.grad = None
        local.backward(batch)
        with torch.no_grad():
            for weight, before in slopes.items():
                weight.copy_(before)
        return loss
