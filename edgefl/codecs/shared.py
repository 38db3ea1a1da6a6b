"""Centroids that add up: all devices share one assignment of rows to clusters, and one basis."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from edgefl.codecs import basis, sum_checks, sum_range, usual_norm
from edgefl.codecs.base import Exchange, Trainables
from edgefl.codecs.budgeted import within_budget
from edgefl.codecs.linear import LinearCodec, OpenedSum, Projected
from edgefl.codecs.payload import finite, flat_tensors, value_count
from edgefl.codecs.projection import (
    Floats,
    Projection,
    Sizes,
    counts_of,
    shaped,
    sizes_within,
    tall,
)
from edgefl.codecs.ring import Numbers, Ring
from edgefl.codecs.rotation import rotate, rotate_back, rotated_length
from edgefl.codecs.sparse import Sparse, dense
from edgefl.codecs.sum_plan import MOST_BITS, SumPlan, read_plan
from edgefl.job import Job
from edgefl_models.weights import Shapes, Weights

# What travels by default. A stored job's basis follows from these, so they are part of its format.
SHARE = 0.105  # coefficients for each of a model's values
FEWEST_COEFFICIENTS = 30_000
FEWEST_BYTES = 8000  # a smaller payload saves little beside the masks, so it gets more bits
USUAL_BITS = 5
MOST_BITS_DOWN = 3  # for each value
MOMENTUM = 0.6
ROUNDS_AT_RANDOM_BELOW = 0.5  # spacings, as a root mean square


@dataclass(frozen=True)
class SharedCodec(LinearCodec):
    """Projects the matrices in `sizes`, then rotates everything and rounds it to numbers that wrap.

    `reach` is about how far a round moves a value, by the job's learning rate and steps.
    """

    shapes: Shapes
    sizes: dict[str, Sizes]
    reach: float
    max_bytes: int | None = None

    @classmethod
    def exchange(cls, job: Job, model: Trainables) -> Exchange:
        values, kb_up = value_count(model.shapes), job.exchange.kb_up
        # Adapters have a low rank already, and a language model needs every direction.
        share = 1.0 if model.adapters or model.language else SHARE
        count = max(int(share * values), min(values, FEWEST_COEFFICIENTS))
        down_bits = min(USUAL_BITS * count, MOST_BITS_DOWN * values)
        down = within_budget(model.shapes, max(FEWEST_BYTES, down_bits / 8) / 1000, None)
        max_bytes = int(1000 * kb_up) if kb_up else None
        if max_bytes:
            count = 8 * (max_bytes - sum_checks.MOST_BYTES) // USUAL_BITS
            count -= math.isqrt(count)  # the rotation's padding
        sizes = {} if model.adapters else sizes_within(model.shapes, count)
        return Exchange(cls(model.shapes, sizes, model.reach, max_bytes), down, MOMENTUM)

    def plan_sum(
        self, shared: Weights, round_number: int, notes: Mapping[str, float], devices: int
    ) -> bytes:
        length, bits = rotated_length(self._count), sum_range.bits_for(devices)
        if self.max_bytes:
            room = 8 * (self.max_bytes - sum_checks.MOST_BYTES)
            bits = max(bits, min(room // length, MOST_BITS))
            length = min(length, room // bits)  # the residual brings the rest to later rounds
        else:
            bits += sum_range.spare_bits(notes)
            bits = max(bits, min(8 * FEWEST_BYTES // length, MOST_BITS // 2))
        outline = sum_range.Outline(self._names, length, bits, devices, self.reach)
        return sum_range.planned(outline, round_number, notes).pack(self.shapes)

    def ring(self, plan: bytes) -> Ring:
        return sum_checks.ring_of(self._read(plan))

    def project(self, update: Weights, shared: Weights, plan: bytes, weight: float) -> Projected:
        read, projections = self._read(plan), self._projections(shared)
        tensors = [finite(tensor) for tensor in flat_tensors(update, self.shapes)]
        # In a unit of its own, so that the largest update does not overflow on its way.
        unit = max(1.0, *(float(np.abs(tensor).max(initial=0)) for tensor in tensors))
        parts = []
        for name, tensor, scale in zip(self._names, tensors, read.scales, strict=True):
            part = tensor / np.float32(unit)
            if name in projections:
                part = projections[name].coefficients(tall(part.reshape(self.shapes[name])))
            parts.append(part / scale)
        rotated = rotate(np.concatenate(parts), plan)[: read.length].astype(np.float64) * unit
        length = float(np.sqrt(np.square(rotated).sum()))
        kept = usual_norm.kept_share(length, read.bound)
        sent, in_spacings = rotated * kept, weight / read.spacing
        if length * kept * in_spacings >= ROUNDS_AT_RANDOM_BELOW * math.sqrt(read.length):
            numbers = np.rint(sent * in_spacings)
            sent = numbers / in_spacings
        else:
            # Most would round to zero. Random rounding is right on average, so nothing is owed.
            random = np.random.default_rng(list(hashlib.sha256(plan + sent.tobytes()).digest()))
            numbers = np.floor(sent * in_spacings + random.random(read.length))
        residual = self._weights(self._parts(sent, plan), projections)
        for name, tensor in residual.items():
            residual[name] = np.asarray(update[name] * np.float32(kept) - tensor)
        payload = sum_checks.packed(numbers, usual_norm.counted(length, read.usual), read)
        return Projected(payload, residual)

    def open_sum(
        self, total: Numbers, shared: Weights, plan: bytes, weights: Sequence[float]
    ) -> OpenedSum:
        read = self._read(plan)
        numbers, counts, fault = sum_checks.checked(total, read, weights)
        if fault:
            return OpenedSum({}, sum_range.widened(read, self._names, counts), fault)
        mean = numbers * (read.spacing / sum(weights))
        parts = self._parts(mean, plan)
        notes = sum_range.followed(read, mean, parts, counts, refits=bool(self.sizes))
        return OpenedSum(self._weights(parts, self._projections(shared)), notes)

    def refitted(self, shared: Weights, step: Sparse, seed: bytes) -> Weights:
        fitted: Weights = {}
        for name, sizes in self.sizes.items():
            matrix = tall(dense({name: step[name]}, {name: self.shapes[name]})[name])
            fitted |= basis.refitted(name, sizes, shared, matrix, seed)
        return fitted

    @cached_property
    def _names(self) -> list[str]:
        return sorted(self.shapes)

    @cached_property
    def _count(self) -> int:
        return sum(counts_of(self.shapes, self.sizes))

    def _read(self, plan: bytes) -> SumPlan:
        return read_plan(plan, self.shapes, rotated_length(self._count))

    def _projections(self, shared: Weights) -> dict[str, Projection]:
        return {name: basis.projection_of(name, each, shared) for name, each in self.sizes.items()}

    def _parts(self, rotated: NDArray[np.floating], plan: bytes) -> dict[str, Floats]:
        """Each tensor's coefficients, in the model's units."""
        values = rotate_back(rotated.astype(np.float32), self._count, plan)
        parts = np.split(values, np.cumsum(counts_of(self.shapes, self.sizes))[:-1])
        scaled = (part * scale for part, scale in zip(parts, self._read(plan).scales, strict=True))
        return dict(zip(self._names, scaled, strict=True))

    def _weights(self, parts: dict[str, Floats], projections: dict[str, Projection]) -> Weights:
        return {
            name: np.ascontiguousarray(shaped(projections[name].matrix(parts[name]), shape))
            if name in projections
            else parts[name].reshape(shape)
            for name, shape in self.shapes.items()
        }
