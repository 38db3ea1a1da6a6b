"""The device's half. It trains from the job's first weights, however late it comes."""

from dataclasses import dataclass

from edgefl.methods.one_shot.assembly import MixtureAssembly
from edgefl.rounds.strategy import Encoded
from edgefl_models.weights import Weights, subtract


@dataclass(frozen=True)
class OneShotDevice:
    assembly: MixtureAssembly

    def model(self, shared: Weights, memory: Weights) -> Weights:
        return self.assembly.first()

    def update(self, shared: Weights, memory: Weights, trained: Weights, plan: bytes) -> Encoded:
        first = self.assembly.first()
        change = subtract({name: trained[name] for name in first}, first)
        return Encoded(self.assembly.codec.encode(trained | change, plan), {})

    def take_back(self, memory: Weights, payload: bytes) -> Weights:
        return memory
