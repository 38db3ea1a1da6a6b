"""A pool's hosts in one process. The requests are the real ones; a function call carries them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from edgefl.calls.caller import Failure
from edgefl.job import Job
from edgefl.methods.pooled.dealing import Footprint, deal
from edgefl.methods.pooled.host import Host
from edgefl.methods.pooled.records import Peer, Pool
from edgefl.methods.pooled.remote import RemoteExperts
from edgefl.wire.keys import Identity
from edgefl_models.pooling.layout import BackboneKit, Expert
from edgefl_models.pooling.routing import backbone_trainer
from edgefl_models.training.trainer import Trainer
from edgefl_models.weights import Weights


class _Shelf:
    def __init__(self, kit: BackboneKit, seed: int) -> None:
        self._kit, self._seed = kit, seed
        self.trained: Weights = {}
        self._saved: dict[Expert, Weights] = {}

    def backbone(self) -> Weights:
        return self.trained or self._kit.initial_weights(self._seed)

    def expert(self, expert: Expert) -> Weights:
        return self._saved.get(expert) or self._kit.initial_expert(expert, self._seed)

    def save_experts(self, experts: Iterable[tuple[Expert, Weights]]) -> None:
        self._saved.update(experts)


class TablePool:
    def __init__(self, job: Job, kit_folder: Path, names: Sequence[str]) -> None:
        self.job, self.kit = job, BackboneKit(kit_folder)
        dealt = deal(Footprint.of(self.kit), dict.fromkeys(names, 10**6))
        assert dealt
        peers = {name: Peer(Identity.generate().public, True) for name in names}
        self.pool = Pool(1, dealt, peers, names[0])
        self.shelves = {name: _Shelf(self.kit, job.seed) for name in names}
        self.hosts = {n: Host(job, self.kit, n, self.shelves[n], True) for n in names}
        for name, host in self.hosts.items():
            host.experts = frozenset(self.pool.experts_of(name))

    def exchange(self, caller: str, requests: Mapping[str, bytes]) -> dict[str, bytes | Failure]:
        return {name: self.hosts[name].serve(caller, request) for name, request in requests.items()}

    def device(self, name: str) -> tuple[RemoteExperts, Trainer]:
        experts = RemoteExperts(self.job, name, self.pool.deal, partial(self.exchange, name))
        return experts, backbone_trainer(self.kit, experts)

    def stacked(self, *, gradients: bool = False) -> Weights:
        """The experts' weights or gradients, under the names that the whole model gives them."""

        def of(expert: Expert) -> Weights:
            share = self.hosts[self.pool.deal[expert.layer][expert.number]].share
            assert share
            return share.gradients(expert) if gradients else share.states()[expert]

        return {
            stack.name: np.stack([of(Expert(layer, n))[matrix] for n in range(stack.shape[0])])
            for layer, stacks in enumerate(self.kit.stacks)
            for matrix, stack in stacks.items()
        }
