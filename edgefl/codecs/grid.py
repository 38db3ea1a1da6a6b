"""Sends every value, or every cluster's mean row, as a whole number of its tensor's spacing.

Under a plan that fixes the spacings, the numbers of different devices can be added up.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgefl.codecs.exchange import Exchange, ExchangeSettings
from edgefl.codecs.kmeans import KMeansCodec, kmeans_exchange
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
    value_count,
)
from edgefl.codecs.rotating_subset import RotatingSubset
from edgefl.codecs.rows import RowsCodec
from edgefl_models.weights import Shapes, Weights

LEVELS = 127
MAX_SENT_WHOLE = 300_000
COARSE_LEVELS, COARSE_TURNS, COARSE_HEADROOM = 3, 3, 2.0
FINEST, COARSEST = 1e-12, 1e30

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class GridCodec:
    """A plan is a spacing for each tensor, where 0 leaves it to the encoder, and `rows`' plan.

    Numbers go up to `levels`. The grid should reach `headroom` times as far as a round's mean.
    """

    shapes: Shapes
    rows: RowsCodec | RotatingSubset | None = None
    levels: int = LEVELS
    headroom: float = 4.0

    def plan(self, weights: Weights, round_number: int) -> bytes:
        clusters = self.rows.plan(weights, round_number) if self.rows else b""
        return bytes(4 * len(self.shapes)) + clusters

    def with_spacings(self, plan: bytes, spacings: list[float]) -> bytes:
        return np.array(spacings, "<f4").tobytes() + plan[4 * len(self.shapes) :]

    def encode(self, update: Weights, plan: bytes) -> bytes:
        given, clusters = self._read_plan(plan)
        tensors = flat_tensors(update, self.shapes)
        spacings, numbers = [], []
        for spacing, values in zip(
            given, self.rows.means(update, clusters) if self.rows else tensors, strict=True
        ):
            spacing = spacing or np.abs(finite(values)).max(initial=0) / self.levels
            spacings.append(np.float32(min(max(spacing, FINEST), COARSEST)))
            limit = self.levels * spacings[-1]
            within = finite(values).clip(-limit, limit)
            numbers.append(np.rint(within / spacings[-1]).astype(np.int8).tobytes())
        plan = self.with_spacings(plan, [*map(float, spacings)])
        size = len(plan).to_bytes(4, "little")
        return b"".join([header(Kind.GRID, self.shapes), size, plan, *numbers])

    def decode(self, payload: bytes) -> Weights:
        plan, numbers = self.numbers(payload)
        return self.update(self.values(numbers.astype(np.float32), plan), plan)

    def numbers(self, payload: bytes) -> tuple[bytes, NDArray[np.int8]]:
        reader = open_payload(payload, Kind.GRID, self.shapes)
        plan = reader.array(np.uint8, reader.number("<u4")).tobytes()
        numbers = reader.array(np.int8, sum(self.lengths(plan)))
        reader.finish()
        return plan, numbers

    def lengths(self, plan: bytes) -> list[int]:
        if self.rows:
            return self.rows.lengths(self._read_plan(plan)[1])
        return np.diff(offsets(self.shapes)).tolist()

    def values(self, numbers: Floats, plan: bytes) -> list[Floats]:
        """What the numbers stand for, tensor by tensor in the order of their names."""
        parts = np.split(numbers, np.cumsum(self.lengths(plan))[:-1])
        return [part * by for part, by in zip(parts, self._read_plan(plan)[0], strict=True)]

    def update(self, values: list[Floats], plan: bytes) -> Weights:
        if self.rows:
            return self.rows.spread(values, self._read_plan(plan)[1])
        return unflatten(np.concatenate(values), self.shapes)

    def _read_plan(self, plan: bytes) -> tuple[Floats, bytes]:
        reader = Reader(plan)
        spacings = reader.floats(len(self.shapes))
        if not ((spacings >= 0) & (spacings <= np.float32(COARSEST))).all():
            raise PayloadError("a spacing is out of range")
        if not self.rows:
            reader.finish()
        return spacings, bytes(reader.rest)


def grid_exchange(
    settings: ExchangeSettings, shapes: Shapes, adapters: bool, seed: int
) -> Exchange:
    return kmeans_exchange(settings, shapes, adapters, seed)._replace(up=GridCodec(shapes))


def rows_on_grid_exchange(
    settings: ExchangeSettings, shapes: Shapes, adapters: bool, seed: int
) -> Exchange:
    up = GridCodec(shapes, RowsCodec(shapes, settings.ratio, seed))
    return kmeans_exchange(settings, shapes, adapters, seed)._replace(up=up)


def coarse_exchange(
    settings: ExchangeSettings, shapes: Shapes, adapters: bool, seed: int
) -> Exchange:
    up = GridCodec(shapes, RotatingSubset(shapes, COARSE_TURNS), COARSE_LEVELS, COARSE_HEADROOM)
    down = KMeansCodec(shapes, settings.keep_down or 1.0, settings.centroids or 4)
    return kmeans_exchange(settings, shapes, adapters, seed)._replace(up=up, down=down)


def summable_exchange(
    settings: ExchangeSettings, shapes: Shapes, adapters: bool, seed: int
) -> Exchange:
    """For as many bytes, a large model learns far more on a coarse grid than by `rows`."""
    whole = adapters or value_count(shapes) <= MAX_SENT_WHOLE
    return (grid_exchange if whole else coarse_exchange)(settings, shapes, adapters, seed)
