"""A pool's hosts in one process. The requests are the real ones; a function call carries them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from edgefl.job import Job
from edgefl.methods.pooled_experts.host import Host
from edgefl.methods.pooled_experts.model.layout import BackbonePackage, Expert
from edgefl.methods.pooled_experts.model.routing import backbone_trainer
from edgefl.methods.pooled_experts.placement import Footprint, place_experts
from edgefl.methods.pooled_experts.records import Peer, Pool
from edgefl.methods.pooled_experts.remote import RemoteExperts
from edgefl.transport.calls.caller import Failure
from edgefl.wire.keys import Identity
from edgefl_models.training.trainer import Trainer
from edgefl_models.weights import Weights


class _InMemoryStore:
    def __init__(self, package: BackbonePackage, seed: int) -> None:
        self._package, self._seed = package, seed
        self.trained: Weights = {}
        self._saved: dict[Expert, Weights] = {}

    def backbone(self) -> Weights:
        return self.trained or self._package.initial_weights(self._seed)

    def expert(self, expert: Expert) -> Weights:
        return self._saved.get(expert) or self._package.initial_expert(expert, self._seed)

    def save_experts(self, experts: Iterable[tuple[Expert, Weights]]) -> None:
        self._saved.update(experts)


class InProcessPool:
    """A pool whose hosts are all in this process, for tests, audits and benchmarks."""

    def __init__(self, job: Job, package_folder: Path, names: Sequence[str]) -> None:
        self.job, self.package = job, BackbonePackage(package_folder)
        placed = place_experts(Footprint.of(self.package), dict.fromkeys(names, 10**6))
        assert placed
        peers = {name: Peer(Identity.generate().public, True) for name in names}
        self.pool = Pool(1, placed, peers, names[0])
        self.stores = {name: _InMemoryStore(self.package, job.seed) for name in names}
        self.hosts = {n: Host(job, self.package, n, self.stores[n], True) for n in names}
        for name, host in self.hosts.items():
            host.experts = frozenset(self.pool.experts_of(name))

    def exchange(self, caller: str, requests: Mapping[str, bytes]) -> dict[str, bytes | Failure]:
        return {name: self.hosts[name].serve(caller, request) for name, request in requests.items()}

    def device(self, name: str) -> tuple[RemoteExperts, Trainer]:
        experts = RemoteExperts(self.job, name, self.pool.placement, partial(self.exchange, name))
        return experts, backbone_trainer(self.package, experts)

    def stacked(self, *, gradients: bool = False) -> Weights:
        """The experts' weights or gradients, under the names that the whole model gives them."""

        def of(expert: Expert) -> Weights:
            share = self.hosts[self.pool.placement[expert.layer][expert.number]].share
            assert share
            return share.gradients(expert) if gradients else share.states()[expert]

        return {
            stack.name: np.stack([of(Expert(layer, n))[matrix] for n in range(stack.shape[0])])
            for layer, stacks in enumerate(self.package.stacks)
            for matrix, stack in stacks.items()
        }
