"""Sends the mean row of each cluster of rows, under one assignment that the whole fleet shares."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgefl.codecs.base import Codec, Exchange, Trainables
from edgefl.codecs.grid import GridCodec
from edgefl.codecs.kmeans import KMeansCodec
from edgefl.codecs.payload import (
    Kind,
    PayloadError,
    compress,
    finite,
    flat_tensors,
    header,
    open_payload,
)
from edgefl.codecs.row_clusters import cluster_means, cluster_rows
from edgefl.codecs.streams import byte_planes, read_byte_planes
from edgefl.job import Job
from edgefl_models.weights import Shapes, Weights


class Clustering(NamedTuple):
    """The cluster of each row of a matrix."""

    clusters: int
    assignment: NDArray[np.integer]


@dataclass(frozen=True)
class RowsCodec(Codec):
    """The codec that sends `ratio` times as many mean rows as a matrix has rows."""

    shapes: Shapes
    ratio: float
    seed: int

    linear: ClassVar[bool] = True

    @classmethod
    def exchange(cls, job: Job, model: Trainables) -> Exchange:
        codec = cls(model.shapes, job.exchange.ratio, job.seed)
        if job.privacy.secure_sum:
            return KMeansCodec.exchange(job, model)._replace(up=GridCodec(model.shapes, codec))
        return Exchange(codec, codec)

    def plan(self, weights: Weights, round_number: int) -> bytes:
        streams = []
        for tensor, (rows, width) in zip(
            flat_tensors(weights, self.shapes), self._matrices(), strict=True
        ):
            clusters = max(1, round(self.ratio * rows))
            # A new seed each round parts the rows that shared a cluster, so their residuals drain.
            seed = (self.seed << 32) + round_number
            streams.append(cluster_rows(finite(tensor).reshape(rows, width), clusters, seed))
        packed = compress(byte_planes(np.concatenate(streams)))
        return header(Kind.ROWS_PLAN, self.shapes) + packed

    def encode(self, update: Weights, plan: bytes) -> bytes:
        # The plan travels in the payload, so that a stored step can be decoded on its own.
        means = (each.astype("<f4").tobytes() for each in self.means(update, plan))
        size = len(plan).to_bytes(4, "little")
        return b"".join([header(Kind.ROWS, self.shapes), size, plan, *means])

    def decode(self, payload: bytes) -> Weights:
        reader = open_payload(payload, Kind.ROWS, self.shapes)
        plan = reader.array(np.uint8, reader.number("<u4")).tobytes()
        means = [reader.floats(length) for length in self.lengths(plan)]
        reader.finish()
        return self.spread(means, plan)

    def means(self, update: Weights, plan: bytes) -> list[NDArray[np.float32]]:
        """Each tensor's mean rows, end to end."""
        return [
            cluster_means(finite(tensor).reshape(len(assignment), -1), assignment, clusters).ravel()
            for tensor, (clusters, assignment) in zip(
                flat_tensors(update, self.shapes), self._read_plan(plan), strict=True
            )
        ]

    def lengths(self, plan: bytes) -> list[int]:
        pairs = zip(self._read_plan(plan), self._matrices(), strict=True)
        return [clusters * width for (clusters, _), (_, width) in pairs]

    def spread(self, means: list[NDArray[np.float32]], plan: bytes) -> Weights:
        update = {
            name: table.reshape(clusters, -1)[assignment].reshape(self.shapes[name])
            for name, table, (clusters, assignment) in zip(
                sorted(self.shapes), means, self._read_plan(plan), strict=True
            )
        }
        return {name: update[name] for name in self.shapes}

    def _matrices(self) -> list[tuple[int, int]]:
        """Each tensor as rows along its last axis. A vector is one row, and so travels whole."""
        shapes = (self.shapes[name] for name in sorted(self.shapes))
        return [(math.prod(shape[:-1]), math.prod(shape[-1:])) for shape in shapes]

    def _read_plan(self, plan: bytes) -> list[Clustering]:
        rows = [rows for rows, _ in self._matrices()]
        body = open_payload(plan, Kind.ROWS_PLAN, self.shapes).decompressed(4 * sum(rows))
        assignments = np.split(read_byte_planes(body, sum(rows)), np.cumsum(rows)[:-1])
        body.finish()
        if any(assignment.max() >= len(assignment) for assignment in assignments):
            raise PayloadError("the plan has more clusters than rows")
        return [Clustering(int(assignment.max()) + 1, assignment) for assignment in assignments]
