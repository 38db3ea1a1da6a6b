"""Places the experts on the devices, by the memory that each has for them."""

import heapq
from collections.abc import Mapping
from typing import NamedTuple

from edgefl.methods.pooled_experts.model.layout import BackbonePackage
from edgefl.methods.pooled_experts.records import ExpertPlacement

MB = 2**20
# Python, torch and its kernels, the data, and one row's activations.
RUNTIME_BYTES = 400 * MB
BACKBONE_COPIES = 12
# The rounded weights, the exact ones, and Adam's two moments.
EXPERT_COPIES = 4
# A hidden state, the expert's inner layer before and after its activation, and the output.
WIDTHS_PER_ROW = 6


class Footprint(NamedTuple):
    """The memory that a mixture takes on a device.

    An expert takes `resting_bytes`, and in a step `step_bytes` more.
    """

    layers: int
    experts: int  # in each layer
    base_bytes: int
    resting_bytes: int
    step_bytes: int

    @classmethod
    def of(cls, package: BackbonePackage) -> "Footprint":
        model = package.spec.model
        activations = WIDTHS_PER_ROW * model.width * package.max_rows // model.experts
        return cls(
            len(package.stacks),
            model.experts,
            RUNTIME_BYTES + 4 * BACKBONE_COPIES * package.trainable_parameters,
            4 * EXPERT_COPIES * package.expert_parameters,
            4 * (package.expert_parameters + activations),
        )

    def room(self, memory_mb: int) -> int:
        """How many experts a device can host."""
        return max(0, memory_mb * MB - self.base_bytes) // (self.resting_bytes + self.step_bytes)


def place_experts(footprint: Footprint, rooms: Mapping[str, int]) -> ExpertPlacement | None:
    """In proportion to the rooms, in every layer. None if they cannot hold all the experts.

    This is Sainte-Laguë's method, so no device gets more than its room.
    """
    layers, experts = footprint.layers, footprint.experts
    if sum(rooms.values()) < layers * experts:
        return None
    claims = sorted((0.5 / room, name, 0) for name, room in rooms.items() if room)
    hosts = []
    for _ in range(layers * experts):
        _, name, held = claims[0]
        heapq.heapreplace(claims, ((held + 1.5) / rooms[name], name, held + 1))
        hosts.append(name)
    return tuple(tuple(hosts[first : first + experts]) for first in range(0, len(hosts), experts))
