"""Which of a mixture's weights are experts, and which are its backbone. Needs no torch."""

import math
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from edgefl_models.blueprint import Parameter
from edgefl_models.kit import Kit
from edgefl_models.weights import Weights

MATRICES = ("up", "down")
# A row or a window of numbers becomes fewer tokens than this.
_MOST_NUMERIC_TOKENS = 32


class Expert(NamedTuple):
    layer: int
    number: int


class BackboneKit(Kit):
    """A mixture's kit, whose weights are all but the experts'. `whole` is the kit as it came."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.whole, blueprint = Kit(folder), self.blueprint
        by_name = {each.name: each for each in blueprint.parameters}
        self.routers = [name for name in by_name if name.endswith(".router")]
        # For each layer, its experts' matrices: (experts, rows, columns).
        self.stacks: list[dict[str, Parameter]] = [
            {matrix: by_name.pop(router.removesuffix("router") + matrix) for matrix in MATRICES}
            for router in self.routers
        ]
        self.blueprint = replace(blueprint, parameters=tuple(by_name.values()))
        self.shapes = {name: each.shape for name, each in by_name.items()}
        self.trainable_parameters = sum(map(math.prod, self.shapes.values()))
        self.expert_shapes = {matrix: each.shape[1:] for matrix, each in self.stacks[0].items()}
        self.expert_parameters = sum(map(math.prod, self.expert_shapes.values()))

    @property
    def most_rows(self) -> int:
        """The most hidden states that one step sends to the experts of one layer."""
        blueprint = self.blueprint
        tokens = blueprint.max_tokens if blueprint.input_kind == "text" else _MOST_NUMERIC_TOKENS
        return blueprint.train.batch * tokens * blueprint.model.top_k

    def initial_expert(self, expert: Expert, seed: int) -> Weights:
        """Its part of the whole model's first weights."""
        return {
            matrix: self.initial_slice(stack, seed, expert.number)
            for matrix, stack in self.stacks[expert.layer].items()
        }
