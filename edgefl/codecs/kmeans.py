"""Keeps an update's largest values, and sends each as the label of one of a few centroids."""

import struct
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edgefl.codecs.base import Codec, Exchange, Trainables
from edgefl.codecs.payload import (
    Kind,
    PayloadError,
    compress,
    finite,
    flat_tensors,
    header,
    offsets,
    open_payload,
    value_count,
)
from edgefl.codecs.scalar_kmeans import fit_centroids, nearest
from edgefl.codecs.sparse import EVERYWHERE, Entries, Sparse, dense
from edgefl.codecs.streams import (
    byte_planes,
    label_stream,
    position_streams,
    read_byte_planes,
    read_labels,
    read_positions,
)
from edgefl.codecs.top_k import largest
from edgefl.job import Job
from edgefl.job.tables import ExchangeSettings
from edgefl_models.weights import Shapes, Weights

# What a device keeps by default of a whole model's update. Small models bear less sparsification.
MIN_SHARE = 0.04
LANGUAGE_SHARE = 0.2
MIN_KEPT = 36_000
DOWN_OVER_UP = 1.65  # a step gathers values from many updates


@dataclass(frozen=True)
class KMeansCodec(Codec):
    """Top-k sparsification to the share `keep`, then scalar k-means on each tensor's values."""

    shapes: Shapes
    keep: float
    centroids: int

    @classmethod
    def exchange(cls, job: Job, model: Trainables) -> Exchange:
        settings, shapes = for_model(job.exchange, model), model.shapes
        if model.adapters:
            up, down, centroids = 1.0, 1.0, 4
        else:
            up = min(1.0, max(MIN_SHARE, MIN_KEPT / value_count(shapes)))
            down, centroids = min(1.0, DOWN_OVER_UP * up), 2
        centroids = settings.centroids or centroids
        return Exchange(
            cls(shapes, settings.keep_up or up, centroids),
            cls(shapes, settings.keep_down or down, centroids),
        )

    def encode(self, update: Weights, plan: bytes) -> bytes:
        count = max(1, round(self.keep * value_count(self.shapes)))
        return self.pack(*largest(flat_tensors(update, self.shapes), count))

    def pack(self, positions: NDArray[np.int64], values: NDArray[np.float32]) -> bytes:
        """The positions rise, through the tensors laid end to end."""
        starts = offsets(self.shapes)
        tables = np.zeros((len(self.shapes), self.centroids), np.float32)
        labels = np.empty(len(values), np.uint8)
        for table, (start, end) in zip(
            tables, pairwise(np.searchsorted(positions, starts)), strict=True
        ):
            fitted = fit_centroids(values[start:end], self.centroids)
            table[: len(fitted)] = fitted
            labels[start:end] = nearest(values[start:end], fitted)
        # The top half of a float32 has its whole range; the residual takes up the lost digits.
        streams = [
            *byte_planes(tables.view(np.uint32).ravel() >> 16, size=2),
            *position_streams(positions, starts),
            label_stream(labels, self.centroids),
        ]
        counts = struct.pack("<BI", self.centroids - 1, len(values))
        return header(Kind.KMEANS, self.shapes) + counts + compress(streams)

    def decode(self, payload: bytes) -> Weights:
        return dense(self.entries(payload), self.shapes)

    def entries(self, payload: bytes) -> Sparse:
        reader = open_payload(payload, Kind.KMEANS, self.shapes)
        centroids, count = reader.number("u1") + 1, reader.number("<u4")
        starts = offsets(self.shapes)
        total, size = int(starts[-1]), len(self.shapes) * centroids
        if count > total:
            raise PayloadError(f"the payload has {count} values, and the model only {total}")
        # A value takes at most a label and a gap; a gap of 255 or more takes four more bytes.
        body = reader.decompressed(2 * size + 2 * count + 4 * (total // 255))
        halves = read_byte_planes(body, size, size=2).astype(np.uint32)
        tables = finite((halves << 16).view(np.float32)).reshape(-1, centroids)
        positions = read_positions(body, count, total)
        labels = read_labels(body, count, centroids)
        body.finish()
        cuts, found = np.searchsorted(positions, starts), {}
        for index, name in enumerate(sorted(self.shapes)):
            kept = slice(cuts[index], cuts[index + 1])
            values = tables[index].take(labels[kept])
            if len(values) == starts[index + 1] - starts[index]:
                found[name] = Entries(EVERYWHERE, values)
            else:
                found[name] = Entries((positions[kept] - starts[index]).astype(np.int32), values)
        return found


def for_model(settings: ExchangeSettings, model: Trainables) -> ExchangeSettings:
    """A language model moves all its weights in every round, and bears less sparsification."""
    if model.adapters or not model.language:
        return settings
    return replace(
        settings,
        keep_up=settings.keep_up or LANGUAGE_SHARE,
        keep_down=settings.keep_down or DOWN_OVER_UP * LANGUAGE_SHARE,
        centroids=settings.centroids or 4,
    )
