"""Trustformer's exchange of row centroids, kept for comparison.

The shared weights are one table of centroids per tensor, which the gateway averages by index.
A device clusters its own rows, and moves each by (shared centroid - its own centroid).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from edgefl.codecs import Codec
from edgefl.codecs.none import NoneCodec
from edgefl.codecs.row_clusters import cluster_means, cluster_rows
from edgefl.job import Job
from edgefl.rounds.strategy import Encoded, Learnable, Strategy
from edgefl_models.weights import Shapes, Weights, subtract, zeros


@dataclass(frozen=True)
class TrustformerGateway:
    codec: Codec

    def step(self, mean: Weights, memory: Weights, plan: bytes) -> Encoded:
        return Encoded(self.codec.encode(mean, plan), {})


@dataclass(frozen=True)
class TrustformerDevice:
    """Remembers each row's cluster, and its offset from the device's own centroid."""

    codec: Codec
    tables: Shapes
    initial: Callable[[], Weights]
    seed: int

    def model(self, shared: Weights, memory: Weights) -> Weights:
        if not memory:
            return self.initial()
        model = {}
        for name, centroids in shared.items():
            offsets, clusters = memory[f"offset/{name}"], memory[f"cluster/{name}"].astype(int)
            model[name] = offsets + centroids[clusters].reshape(offsets.shape)
        return model

    def update(self, shared: Weights, memory: Weights, trained: Weights, plan: bytes) -> Encoded:
        own, memory = {}, {}
        for name, (count, width) in self.tables.items():
            tensor = trained[name]
            matrix = tensor.reshape(-1, width)
            clusters = cluster_rows(matrix, count, self.seed)
            own[name] = cluster_means(matrix, clusters, count)
            memory[f"offset/{name}"] = tensor - own[name][clusters].reshape(tensor.shape)
            memory[f"cluster/{name}"] = clusters.astype(np.float32)
        return Encoded(self.codec.encode(subtract(own, shared), plan), memory)

    def take_back(self, memory: Weights, payload: bytes) -> Weights:
        return memory


def trustformer(job: Job, model: Learnable) -> Strategy:
    tables: Shapes = {
        name: (max(1, round(job.exchange.ratio * math.prod(shape[:-1]))), math.prod(shape[-1:]))
        for name, shape in model.shapes.items()
    }
    codec = NoneCodec(tables)
    device = TrustformerDevice(codec, tables, lambda: model.initial_weights(job.seed), job.seed)
    gateway = TrustformerGateway(codec)
    return Strategy(tables, lambda: zeros(tables), codec, codec, gateway, device, personal=True)
