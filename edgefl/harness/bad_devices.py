"""The job's [simulate.bad] table: how many of a simulation's devices misbehave, and how."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct, structs

from edgefl_models.weights import Weights, add, norm, scale, subtract

Count = Annotated[int, Meta(ge=0, le=2000)]

TOO_LARGE = 10  # times the update that the device would have sent


class BadDevices(Struct, frozen=True, kw_only=True):
    flipped: Count = 0
    scaled: Count = 0
    noise: Count = 0

    @property
    def count(self) -> int:
        return sum(structs.astuple(self))

    def among(self, names: Sequence[str]) -> dict[str, str]:
        """The fault of each bad device. They are the fleet's last."""
        faults = [fault for fault, count in structs.asdict(self).items() for _ in range(count)]
        return dict(zip(names[len(names) - len(faults) :], faults, strict=True))


def _scaled(first: Weights, trained: Weights, seed: int) -> Weights:
    return add(first, scale(subtract(trained, first), -TOO_LARGE))


def _noise(first: Weights, trained: Weights, seed: int) -> Weights:
    random, size = np.random.default_rng(seed), sum(tensor.size for tensor in first.values())
    noise = {name: random.standard_normal(first[name].shape, np.float32) for name in sorted(first)}
    return add(first, scale(noise, TOO_LARGE * norm(subtract(trained, first)) / math.sqrt(size)))


# Flipped labels are in the device's file, so its training needs no change.
SPOILERS: dict[str | None, Callable[[Weights, Weights, int], Weights]] = {
    "scaled": _scaled,
    "noise": _noise,
}
