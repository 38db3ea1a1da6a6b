"""What the defences share."""

from torch import Tensor

from edgefl.methods.split.defences.lexicon import Lexicon
from edgefl.methods.split.model.guard import Guard


class Defence(Guard):
    """It has no weights in the model, and what it remembers stays in the device's memory."""

    def __init__(self, strength: float, lexicon: Lexicon) -> None:
        self.strength, self.lexicon = strength, lexicon
        self._penalty: Tensor | float = 0.0

    def penalty(self) -> Tensor | float:
        penalty, self._penalty = self._penalty, 0.0
        return penalty
