"""A member that hosts experts for its peers, takes turns, and collects its own release."""

import os
import random
import time
from typing import Any

from edgefl.job import Job
from edgefl.methods.pooled_experts.collecting import ExpertCollector
from edgefl.methods.pooled_experts.peers import Peers
from edgefl.methods.pooled_experts.placement import MB
from edgefl.rounds.device_state import DeviceAction, DeviceState, Install, SaveSnapshot, SaveStep
from edgefl.rounds.pooled_participant import PooledParticipant
from edgefl.transport.events import Events
from edgefl.transport.link import Packet
from edgefl.uplink.session import Session
from edgefl.wire.messages import read_release
from edgefl_device.allowance import Allowance
from edgefl_device.installing import bundle_for, refuse
from edgefl_device.member import Duties, Member
from edgefl_device.pooling.learner import PooledLearner
from edgefl_device.store import DeviceStore
from edgefl_models.errors import EdgeflError
from edgefl_models.spec import WEIGHTS_FILE
from edgefl_models.training.allocator import give_back_freed_memory
from edgefl_models.weights import Weights
from edgefl_models.weights_file import read_weights

# From this size on, memory is taken to matter more than speed.
LARGE_PARAMETERS = 10**7


def _memory_mb(duties: Duties) -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // MB
    limit = duties.source.training_thread.options.memory_limit_mb if duties.source else None
    return min(installed, limit or installed)


class PooledMember(Member):
    rules: PooledParticipant

    def __init__(
        self,
        job: Job,
        store: DeviceStore,
        session: Session,
        events: Events,
        duties: Duties,
        allowance: Allowance,
    ) -> None:
        self._peers = Peers(job, store, session, duties.shares_experts)
        super().__init__(job, store, session, events, duties, allowance)
        limited = duties.source and duties.source.training_thread.options.memory_limit_mb
        if limited or self._package.trainable_parameters >= LARGE_PARAMETERS:
            give_back_freed_memory()
        self._waiting: Install | None = None
        self._collecting: tuple[Install, ExpertCollector] | None = None

    def _new_rules(self, state: DeviceState) -> PooledParticipant:
        return PooledParticipant(self.method, state, random.Random(), _memory_mb(self._duties))

    def _new_learner(self, *arguments: Any) -> PooledLearner:
        return PooledLearner(self._peers, *arguments)

    def on_peer(self, packet: Packet) -> None:
        self._peers.receive(packet)

    def on_tick(self, now: float) -> None:
        if self._peers.failure:
            raise self._peers.failure
        if self._collecting and not self._collecting[1].is_alive():
            (order, collector), self._collecting = self._collecting, None
            self._on_collected(order, collector.error)
        informed = self.rules.pool or not self._peers.checkpoint.turn.turns
        if self._waiting and informed and not self._collecting:
            order, self._waiting = self._waiting, None
            bundle = self._store.path_of(bundle_for(read_release(order.release)))
            self._collecting = order, ExpertCollector(self._peers, bundle, self._without())
            self._collecting[1].start()
        self.rules.collecting = bool(self._collecting or self._waiting)
        super().on_tick(now)

    def close(self) -> None:
        self._peers.close()

    def final_model(self) -> Weights:
        served = self._store.standing().served
        assert served
        file = self._store.path_of(served) / WEIGHTS_FILE
        return read_weights(file, self._package.spec.parameters)

    def _without(self) -> set[str]:
        """The routers have learned to do without a host that was lost before the last turn."""
        pool, last = self.rules.pool, self._peers.checkpoint.turn
        # A simulation scores weights alone, which do not say that an expert is missing.
        lost = set(last.without) - pool.present if pool and not self._duties.strict else set()
        return lost | set(self._duties.without)

    def _on_collected(self, order: Install, error: Exception | None) -> None:
        if error is None:
            super()._perform([order._replace(model=None)])
            return
        if not isinstance(error, EdgeflError):
            raise error
        outcome = refuse(self._store, read_release(order.release), error)
        self.rules.on_installed(outcome, self._store.bundled(), time.monotonic())

    def _perform(self, actions: list[DeviceAction]) -> None:
        self._peers.follow(self.rules.pool)
        for action in actions:
            if isinstance(action, Install) and action.model is not None:
                self._waiting, self.rules.collecting = action, True
                continue
            if isinstance(action, SaveStep | SaveSnapshot):
                self._peers.host.settle(self.rules.state.version.round)
            super()._perform([action])
