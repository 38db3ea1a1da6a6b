"""The places where a device can defend what it sends. Shapes: T real tokens, W width."""

from torch import Tensor


class Guard:
    """The hooks of a defence, which here change nothing. Training and prediction call them."""

    def tokens(self, ids: Tensor) -> Tensor:
        """The ids, of any shape, that the model reads."""
        return ids

    def send(self, hidden: Tensor, ids: Tensor | None) -> Tensor:
        """The activations (T, W) that leave the device. Numbers have no `ids` (T,)."""
        return hidden

    def receive(self, hidden: Tensor) -> Tensor:
        """What the device makes of the body's answer (T, W) to the last `send`."""
        return hidden

    def penalty(self) -> Tensor | float:
        """What the last `send` adds to the loss."""
        return 0.0

    def gradient(self, gradient: Tensor) -> Tensor:
        """The gradient that leaves the device."""
        return gradient
