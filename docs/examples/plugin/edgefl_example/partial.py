"""Partial training: some tensors keep their first values, and never travel."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import filter as matching
from typing import TYPE_CHECKING, Any

from edgefl.codecs import make_exchange
from edgefl.methods import Method, trainables_of
from edgefl.rounds.strategy import DeviceHalf, Encoded, OptimizingGateway, Strategy
from edgefl_models.errors import EdgeflError
from edgefl_models.package import ModelPackage
from edgefl_models.plugins import PluginSettings
from edgefl_models.weights import Weights

if TYPE_CHECKING:  # it loads torch, which a device that only serves does not have
    from edgefl_models.training.trainer import Trainer


class PartialSettings(PluginSettings, frozen=True, kw_only=True):
    """The job's [partial] table. `frozen` holds tensors' names, with * as a wildcard."""

    table = "partial"

    frozen: tuple[str, ...] = ("*.attention.*",)


@dataclass(frozen=True)
class PartialDevice(DeviceHalf):
    """A device whose model is the shared tensors and the frozen ones."""

    frozen: Weights

    def model(self, shared: Weights, memory: Weights) -> Weights:
        return self.frozen | shared

    def update(self, shared: Weights, memory: Weights, trained: Weights, plan: bytes) -> Encoded:
        return super().update(shared, memory, {name: trained[name] for name in shared}, plan)


class PartialTraining(Method):
    """A method that runs federated rounds on the tensors that are not frozen."""

    Settings = PartialSettings

    def strategy(self, package: ModelPackage) -> Strategy:
        first, names = package.initial_weights(self.job.seed), self._frozen_names(package)
        frozen = {name: first.pop(name) for name in names}
        shapes = {name: tensor.shape for name, tensor in first.items()}
        up, down, momentum = make_exchange(self.job, trainables_of(package)._replace(shapes=shapes))
        gateway = OptimizingGateway(down, momentum, self.job)
        return Strategy(shapes, first.copy, up, down, gateway, PartialDevice(up, frozen))

    def trainer(self, package: ModelPackage, **options: Any) -> Trainer:
        """The optimizer skips a tensor without a gradient."""
        trainer = super().trainer(package, **options)
        tensors = trainer.network.trainable()
        for name in self._frozen_names(package):
            tensors[name].register_post_accumulate_grad_hook(lambda t: setattr(t, "grad", None))
        return trainer

    def _frozen_names(self, package: ModelPackage) -> list[str]:
        names = set()
        for pattern in PartialSettings.of(self.job).frozen:
            if not (found := matching(package.shapes, pattern)):
                raise EdgeflError(
                    f'partial.frozen has "{pattern}", which matches no tensor. '
                    f"Choose from: {', '.join(package.shapes)}."
                )
            names.update(found)
        if len(names) == len(package.shapes):
            raise EdgeflError("partial.frozen matches every tensor. Leave some to train.")
        return sorted(names)
