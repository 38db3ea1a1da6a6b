"""From the shelf to the model that is served, with NumPy alone."""

from dataclasses import dataclass

import numpy as np
import zstandard

from edgefl.codecs import Codec
from edgefl.method_settings import OneShotSettings
from edgefl.methods.one_shot.choices import top_k
from edgefl.methods.one_shot.expert_set import EXPERT
from edgefl.methods.one_shot.model.gates import CENTROIDS, centroid_gate
from edgefl_models.mixture_layout import GATE, GRAPH, Mixture, part, stacked, trunk_of
from edgefl_models.package import ModelPackage
from edgefl_models.weights import Weights, add


@dataclass(frozen=True)
class MixtureAssembly:
    package: ModelPackage
    seed: int
    settings: OneShotSettings
    codec: Codec

    def first(self) -> Weights:
        return self.package.initial_weights(self.seed)

    def mixture(self, shelf: Weights) -> Mixture:
        """Its experts are in the order of their devices' names."""
        first, uploads = self.first(), part(shelf, EXPERT)
        decoded = [self.codec.decode(uploads[name].tobytes()) for name in sorted(uploads)]
        experts = stacked([add(first, change) for change in decoded])
        chosen = top_k(self.settings, len(uploads))
        if self.settings.gate == "centroids" and len(uploads) > 1:
            gate = centroid_gate([change[CENTROIDS] for change in decoded])
            return Mixture(experts, trunk_of(first), gate, chosen)
        if self.settings.gate == "generator" and len(uploads) > 1:
            return Mixture(experts, trunk_of(_mean(experts)), part(shelf, GATE), chosen)
        return Mixture(experts, {}, {}, len(uploads))

    def served(self, shelf: Weights) -> Weights:
        """Without any expert, the untrained model."""
        if not shelf:
            return self.first()
        mixture = self.mixture(shelf)
        if self.settings.gate == "average":
            return _mean(mixture.experts)
        return mixture.with_graph(zstandard.decompress(shelf[GRAPH].tobytes()))


def _mean(experts: Weights) -> Weights:
    return {name: tensor.mean(0, dtype=np.float32) for name, tensor in experts.items()}
