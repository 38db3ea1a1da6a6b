"""Laplace noise on activations and gradients."""

from torch import Tensor

from edgefl.methods.split.defences.base import Defence, laplace_like, spread


class Laplace(Defence):
    """Laplace noise. The strength is its size over the signal's."""

    def send(self, hidden: Tensor, ids: Tensor | None) -> Tensor:
        return noised(hidden, self.strength)

    def gradient(self, gradient: Tensor) -> Tensor:
        return noised(gradient, self.strength)


def noised(x: Tensor, ratio: float) -> Tensor:
    """Scaled back to the size of `x`, which the next layer was made for."""
    return (x + ratio * spread(x) * laplace_like(x)) / (1 + ratio**2) ** 0.5
