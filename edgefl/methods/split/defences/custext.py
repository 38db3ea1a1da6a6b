"""CusText (Chen et al., 2023): one of a token's few nearest neighbours takes its place."""

from torch import Tensor

from edgefl.methods.split.defences.replacement import Replacement

NEIGHBOURS = 20


class CusText(Replacement):
    def candidates(self, distances: Tensor) -> tuple[Tensor, Tensor]:
        return self.nearest(distances, NEIGHBOURS)

    def chances(self, distances: Tensor, epsilon: float) -> Tensor:
        likeness = 1 - distances / distances[:, -1:].clamp(min=1e-12)
        return (epsilon / 2 * likeness).softmax(1)
