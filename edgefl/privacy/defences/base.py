"""The places where a defence can act. Shapes: T real tokens, W width."""

from torch import Tensor

from edgefl.privacy.defences.lexicon import Lexicon


class Defence:
    """Does nothing. A device calls these in order, in training and in prediction alike.

    A defence has no weights in the model, and what it remembers stays in the device's memory.
    """

    def __init__(self, strength: float, lexicon: Lexicon) -> None:
        self.strength, self.lexicon = strength, lexicon
        self._penalty: Tensor | float = 0.0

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
        penalty, self._penalty = self._penalty, 0.0
        return penalty

    def gradient(self, gradient: Tensor) -> Tensor:
        """The gradient that leaves the device."""
        return gradient
