"""Sends every value, or every cluster's mean row, as a whole number of its tensor's spacing.

Under a plan that fixes the spacings, the numbers of different devices can be added up.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from edgefl.codecs.base import FULL_LEVELS, Exchange, LinearCodec, Trainables
from edgefl.codecs.kmeans import KMeansCodec, for_model
from edgefl.codecs.payload import (
    Kind,
    PayloadError,
    Reader,
    finite,
    flat_tensors,
    header,
    offsets,
    open_payload,
    unflatten,
)
from edgefl.codecs.rotating_subset import RotatingSubset
from edgefl.job import Job
from edgefl_models.weights import Shapes, Weights

COARSE_LEVELS, COARSE_TURNS, COARSE_HEADROOM = 3, 3, 2.0
FINEST, COARSEST = 1e-12, 1e30

Floats = NDArray[np.float32]


class Projection(Protocol):
    """A linear map from an update to fewer values, under a plan that all devices share."""

    def plan(self, weights: Weights, round_number: int) -> bytes: ...

    def lengths(self, plan: bytes) -> list[int]: ...

    def means(self, update: Weights, plan: bytes) -> list[Floats]: ...

    def spread(self, means: list[Floats], plan: bytes) -> Weights: ...


@dataclass(frozen=True)
class GridCodec(LinearCodec):
    """Uniform quantization of an update, or of its projection.

    A plan is a spacing for each tensor, where 0 leaves it to the encoder, then the projection's.
    """

    shapes: Shapes
    projection: Projection | None = None
    levels: int = FULL_LEVELS
    headroom: float = 4.0

    @classmethod
    def exchange(cls, job: Job, model: Trainables) -> Exchange:
        return KMeansCodec.exchange(job, model)._replace(up=cls(model.shapes))

    def plan(self, weights: Weights, round_number: int) -> bytes:
        clusters = self.projection.plan(weights, round_number) if self.projection else b""
        return bytes(4 * len(self.shapes)) + clusters

    def with_spacings(self, plan: bytes, spacings: list[float]) -> bytes:
        return np.array(spacings, "<f4").tobytes() + plan[4 * len(self.shapes) :]

    def encode(self, update: Weights, plan: bytes) -> bytes:
        given, clusters = self._read_plan(plan)
        tensors = flat_tensors(update, self.shapes)
        spacings, numbers = [], []
        for spacing, values in zip(
            given,
            self.projection.means(update, clusters) if self.projection else tensors,
            strict=True,
        ):
            spacing = spacing or np.abs(finite(values)).max(initial=0) / self.levels
            spacings.append(np.float32(min(max(spacing, FINEST), COARSEST)))
            limit = self.levels * spacings[-1]
            within = finite(values).clip(-limit, limit)
            numbers.append(np.rint(within / spacings[-1]).astype(np.int8).tobytes())
        plan = self.with_spacings(plan, [*map(float, spacings)])
        size = len(plan).to_bytes(4, "little")
        return b"".join([header(Kind.GRID, self.shapes), size, plan, *numbers])

    def numbers(self, payload: bytes) -> tuple[bytes, NDArray[np.int8]]:
        reader = open_payload(payload, Kind.GRID, self.shapes)
        plan = reader.array(np.uint8, reader.number("<u4")).tobytes()
        numbers = reader.array(np.int8, sum(self.lengths(plan)))
        reader.finish()
        return plan, numbers

    def lengths(self, plan: bytes) -> list[int]:
        if self.projection:
            return self.projection.lengths(self._read_plan(plan)[1])
        return np.diff(offsets(self.shapes)).tolist()

    def values(self, numbers: Floats, plan: bytes) -> list[Floats]:
        parts = np.split(numbers, np.cumsum(self.lengths(plan))[:-1])
        return [part * by for part, by in zip(parts, self._read_plan(plan)[0], strict=True)]

    def update(self, values: list[Floats], plan: bytes) -> Weights:
        if self.projection:
            return self.projection.spread(values, self._read_plan(plan)[1])
        return unflatten(np.concatenate(values), self.shapes)

    def _read_plan(self, plan: bytes) -> tuple[Floats, bytes]:
        reader = Reader(plan)
        spacings = reader.floats(len(self.shapes))
        if not ((spacings >= 0) & (spacings <= np.float32(COARSEST))).all():
            raise PayloadError("a spacing is out of range")
        if not self.projection:
            reader.finish()
        return spacings, bytes(reader.rest)


class CoarseCodec(GridCodec):
    """A grid of few levels, for a rotating subset of the values."""

    @classmethod
    def exchange(cls, job: Job, model: Trainables) -> Exchange:
        settings, shapes = for_model(job.exchange, model), model.shapes
        return Exchange(
            cls(shapes, RotatingSubset(shapes, COARSE_TURNS), COARSE_LEVELS, COARSE_HEADROOM),
            KMeansCodec(shapes, settings.keep_down or 1.0, settings.centroids or 4),
        )
