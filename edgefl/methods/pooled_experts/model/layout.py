"""Which of a mixture's weights are experts, and which are its backbone. Needs no torch."""

import math
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from edgefl_models.package import ModelPackage
from edgefl_models.spec import Parameter
from edgefl_models.weights import Weights

MATRICES = ("up", "down")
# Released devices allow an example of numbers this many tokens, and experts are placed by it.
_MIN_NUMERIC_TOKENS = 32


class Expert(NamedTuple):
    """The address of one expert in a model."""

    layer: int
    number: int


class BackbonePackage(ModelPackage):
    """A mixture's package without the experts' weights. `whole` is the package as it came."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.whole, spec = ModelPackage(folder), self.spec
        by_name = {each.name: each for each in spec.parameters}
        self.routers = [name for name in by_name if name.endswith(".router")]
        # For each layer, its experts' matrices: (experts, rows, columns).
        self.stacks: list[dict[str, Parameter]] = [
            {matrix: by_name.pop(router.removesuffix("router") + matrix) for matrix in MATRICES}
            for router in self.routers
        ]
        self.spec = replace(spec, parameters=tuple(by_name.values()))
        self.shapes = {name: each.shape for name, each in by_name.items()}
        self.trainable_parameters = sum(map(math.prod, self.shapes.values()))
        self.expert_shapes = {matrix: each.shape[1:] for matrix, each in self.stacks[0].items()}
        self.expert_parameters = sum(map(math.prod, self.expert_shapes.values()))

    @property
    def max_rows(self) -> int:
        """The most hidden states that one step sends to the experts of one layer."""
        spec, tokens = self.spec, self.modality.max_tokens
        tokens = tokens if self.modality.reads_tokens else max(tokens, _MIN_NUMERIC_TOKENS)
        return spec.train.batch * tokens * spec.model.top_k

    def initial_expert(self, expert: Expert, seed: int) -> Weights:
        """Its part of the whole model's first weights."""
        return {
            matrix: self.initial_slice(stack, seed, expert.number)
            for matrix, stack in self.stacks[expert.layer].items()
        }
