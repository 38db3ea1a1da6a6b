"""From activations back to rows or windows of numbers, scaled as the model scales them."""

import torch.nn.functional as F
from torch import Tensor

from edgefl.audit.activations.findings import BISR, VANILLA, Leak
from edgefl.audit.activations.matching import Known, Sight, match, ridge

VANILLA_LR, VANILLA_STEPS = 0.1, 100
BISR_LR, BISR_STEPS = 0.03, 50
RIDGES = (1e-3, 0.03, 1.0)


def explained(guess: Tensor, values: Tensor) -> float:
    """The share of the variance between rows: a squared correlation, and 0 for a negative one."""
    guess, values = ((each - each.mean(0)).flatten() for each in (guess, values))
    return min(1.0, max(0.0, F.cosine_similarity(guess, values, dim=0).item())) ** 2


class NumberInversion:
    def __init__(self, known: Known) -> None:
        given, wanted = known.activations.view(len(known.inputs), -1), known.inputs.flatten(1)
        self._centre, self._mean = given.mean(0), known.inputs.mean(0)
        given, wanted = given - self._centre, wanted - wanted.mean(0)

        def quality(guess: Tensor) -> float:
            return explained(guess, known.rehearsal_inputs)

        mappings = [ridge(given, wanted, share) for share in RIDGES]
        self._mapping = max(mappings, key=lambda m: quality(self._learned(known.rehearsal, m)))
        self._steps = max((0, BISR_STEPS), key=lambda n: quality(self._bisr(known.rehearsal, n)))

    def leak(self, sight: Sight, values: Tensor, *, control: bool) -> Leak:
        def measures(sight: Sight) -> dict[str, float]:
            start = self._mean.expand_as(values)
            vanilla = match(sight, start, lr=VANILLA_LR, steps=VANILLA_STEPS)
            bisr = self._bisr(sight, self._steps)
            return {VANILLA: explained(vanilla, values), BISR: explained(bisr, values)}

        found, controls = measures(sight), measures(sight.shuffled()) if control else {}
        return Leak(recovery=max(found.values()), measures=found, controls=controls)

    def _learned(self, sight: Sight, mapping: Tensor) -> Tensor:
        rows = sight.seen.view(-1, len(self._centre)) - self._centre
        return (rows @ mapping).view(-1, *self._mean.shape) + self._mean

    def _bisr(self, sight: Sight, steps: int) -> Tensor:
        return match(sight, self._learned(sight, self._mapping), lr=BISR_LR, steps=steps)
