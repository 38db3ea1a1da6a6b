"""Each device trains alone and uploads once. Its model becomes a frozen expert of a mixture."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec.structs import replace

from edgefl.job import Job
from edgefl.methods.one_shot.assembly import MixtureAssembly
from edgefl.methods.one_shot.choices import resolve_settings
from edgefl.methods.one_shot.device import OneShotDevice
from edgefl.methods.one_shot.expert_set import ExpertSetCodec, changed
from edgefl.methods.one_shot.gateway import OneShotGateway
from edgefl.methods.one_shot.model.gates import CENTROIDS
from edgefl.methods.one_shot.upload import upload_codec
from edgefl.rounds.strategy import Learnable, Strategy
from edgefl_models.architectures import code_file
from edgefl_models.examples import Examples
from edgefl_models.mixture_layout import trunk_of
from edgefl_models.package import ModelPackage
from edgefl_models.weights import Weights

if TYPE_CHECKING:
    from edgefl_models.training.trainer import Trainer


class OneShot(Strategy):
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
        from edgefl.methods.one_shot.model.centroids import feature_centroids

        trunk, count, minimum = trunk_of(assembly.first()), settings.centroids, settings.min_cluster
        return {CENTROIDS: feature_centroids(trainer, trunk, examples, count, minimum, seed)}


def one_shot(job: Job, model: Learnable) -> Strategy:
    assert isinstance(model, ModelPackage)
    settings = resolve_settings(job, model.spec)
    up = upload_codec(job, model, settings.centroids if settings.gate == "centroids" else 0)
    assembly = MixtureAssembly(model, job.seed, settings, up)
    return OneShot(
        {**model.shapes, CENTROIDS: (up.centroids, up.width)},
        dict,
        up,
        ExpertSetCodec(),
        OneShotGateway(assembly, code_file(job.model.name)),
        OneShotDevice(assembly),
    )
