"""Each device trains alone and uploads once. Its model becomes a frozen expert of a mixture."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec.structs import replace

from edgefl.job import Job
from edgefl.methods.method import Learnable, Method
from edgefl.methods.one_shot.assembly import Assembly
from edgefl.methods.one_shot.choices import settle
from edgefl.methods.one_shot.device import OneShotDevice
from edgefl.methods.one_shot.gateway import OneShotGateway
from edgefl.methods.one_shot.shelf import ShelfCodec, changed
from edgefl.methods.one_shot.upload import upload_codec
from edgefl_models.backbones import code_file
from edgefl_models.examples import Examples
from edgefl_models.kit import Kit
from edgefl_models.mixture.gates import CENTROIDS
from edgefl_models.mixture.layout import trunk_of
from edgefl_models.weights import Weights

if TYPE_CHECKING:
    from edgefl_models.training.trainer import Trainer


class OneShot(Method):
    """Its shared weights are a shelf, and its `shapes` those of one upload."""

    gateway: OneShotGateway

    def apply(self, shared: Weights, step: bytes) -> Weights:
        return changed(shared, self.down.decode(step))

    def fits(self, shared: Weights) -> bool:
        return True  # a shelf has no fixed shapes

    def served(self, shared: Weights, memory: Weights) -> Weights:
        return self.gateway.assembly.served(shared)

    def settled(self, job: Job) -> Job:
        return replace(job, one_shot=self.gateway.assembly.settings)

    def summary(self, trainer: Trainer, examples: Examples, seed: int) -> Weights:
        assembly = self.gateway.assembly
        if (settings := assembly.settings).gate != "centroids":
            return {}
        from edgefl_models.mixture.centroids import feature_centroids

        trunk, count, least = trunk_of(assembly.first()), settings.centroids, settings.min_cluster
        return {CENTROIDS: feature_centroids(trainer, trunk, examples, count, least, seed)}


def one_shot(job: Job, model: Learnable) -> Method:
    assert isinstance(model, Kit)
    settings = settle(job, model.blueprint)
    up = upload_codec(job, model, settings.centroids if settings.gate == "centroids" else 0)
    assembly = Assembly(model, job.seed, settings, up)
    return OneShot(
        {**model.shapes, CENTROIDS: (up.centroids, up.width)},
        dict,
        up,
        ShelfCodec(),
        OneShotGateway(assembly, code_file(job.model.name)),
        OneShotDevice(assembly),
    )
