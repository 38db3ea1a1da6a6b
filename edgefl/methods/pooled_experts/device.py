"""A device that hosts experts for its peers, takes turns, and collects its own release."""

from __future__ import annotations

import hashlib
import logging
import math
import os
import time
from random import Random
from typing import TYPE_CHECKING

from msgspec.structs import replace

from edgefl.methods.pooled_experts.checkpoint import LastTurn
from edgefl.methods.pooled_experts.collecting import ExpertCollector
from edgefl.methods.pooled_experts.peers import Peers
from edgefl.methods.pooled_experts.placement import MB, Footprint
from edgefl.methods.pooled_experts.records import Begin, Pool, TurnReport, pack
from edgefl.methods.pooled_experts.remote import RemoteExperts
from edgefl.privacy.ledger import Ledger
from edgefl.roles.device import CHOICES, DeviceContext, DeviceRole, LocalResult
from edgefl.rounds.device_state import (
    Contribution,
    DeviceAction,
    DeviceState,
    Install,
    RefuseRelease,
    SaveSnapshot,
    SaveStep,
    Train,
)
from edgefl.rounds.participant import Actions, Participant
from edgefl.rounds.strategy import Strategy
from edgefl.seeds import derive_seed
from edgefl.training.local import TrainingOptions
from edgefl.transport.link import Packet
from edgefl.wire.keys import unpack
from edgefl.wire.messages import Notice, Status, Update, read_release
from edgefl_models.choices import Choices
from edgefl_models.errors import EdgeflError
from edgefl_models.examples import Examples
from edgefl_models.spec import WEIGHTS_FILE
from edgefl_models.training.allocator import give_back_freed_memory
from edgefl_models.weights import Weights, weights_sha256
from edgefl_models.weights_file import read_weights

if TYPE_CHECKING:
    from edgefl_models.training.trainer import Trainer

log = logging.getLogger(__name__)

# From this size on, memory is taken to matter more than speed.
LARGE_PARAMETERS = 10**7


class PooledParticipant(Participant):
    """A device's rules in a pool. It is not done while `collecting` a release's experts."""

    def __init__(
        self, strategy: Strategy, state: DeviceState, random: Random, memory_mb: int
    ) -> None:
        super().__init__(strategy, state, random)
        self.pool: Pool | None = None
        self.collecting = False
        self._memory_mb = memory_mb

    @property
    def done(self) -> bool:
        return super().done and not self.collecting

    @property
    def latest_round(self) -> int:
        return self._follower.latest.round

    def _on_notice(self, notice: Notice, now: float) -> Actions:
        if notice.request:
            self.pool = unpack(notice.request, Pool)
        return super()._on_notice(notice, now)

    def _status(self, ask: bool) -> Status:
        return replace(super()._status(ask), memory_limit_mb=self._memory_mb)


class PooledDeviceRole(DeviceRole):
    """Pooled experts' part in a device."""

    _rules: PooledParticipant

    def __init__(self, context: DeviceContext) -> None:
        super().__init__(context)
        self._peers, self._options = Peers(context), context.owner.training or TrainingOptions()
        self._waiting: Install | None = None
        self._collecting: tuple[Install, ExpertCollector] | None = None
        self._prepared = False
        large = context.package.trainable_parameters >= LARGE_PARAMETERS
        if large or self._options.memory_limit_mb:
            give_back_freed_memory()

    def participant(self, state: DeviceState) -> Participant:
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // MB
        memory_mb = min(installed, self._options.memory_limit_mb or installed)
        self._rules = PooledParticipant(self.strategy, state, Random(), memory_mb)
        return self._rules

    def prepare(self) -> None:
        if not self._prepared:
            self._trainer(None)
            self._prepared = True

    def train(self, order: Train, examples: Examples, ledger: Ledger | None) -> LocalResult:
        from edgefl.methods.pooled_experts.turn import Overtaken

        base, checkpoint, steps = order.call.base, self._peers.checkpoint, 0
        # After a crash the turn may be on disk already, and the hosts have its gradients.
        if checkpoint.turn.round != base.round + 1:
            try:
                steps = self._take_turn(base.round, examples)
            except Overtaken:
                log.warning("the turn has gone to another device")
                return LocalResult(None)
        turn = checkpoint.turn
        name = hashlib.sha256(b"%d" % base.round + turn.report).digest()[:16]
        update = Update(name, base, len(examples), turn.loss, turn.report)
        return LocalResult(Contribution(update, {}), steps)

    def filter(self, actions: list[DeviceAction]) -> list[DeviceAction]:
        self._peers.follow(self._rules.pool)
        passed = []
        for action in actions:
            if isinstance(action, Install) and action.model is not None:
                self._waiting, self._rules.collecting = action, True
                continue
            if isinstance(action, SaveStep | SaveSnapshot):
                self._peers.host.save_through(self._rules.state.version.round)
            passed.append(action)
        return passed

    def on_tick(self) -> list[DeviceAction]:
        if self._peers.failure:
            raise self._peers.failure
        actions = self._collected()
        informed = self._rules.pool or not self._peers.checkpoint.turn.turns
        # Installing a bundle prunes the others, so the next one is not begun beside it.
        if self._waiting and informed and not (self._collecting or actions):
            order, self._waiting = self._waiting, None
            actions = self._collect(order)
        self._rules.collecting = bool(self._collecting or self._waiting)
        return actions

    def on_call(self, packet: Packet) -> None:
        self._peers.receive(packet)

    def final_model(self, state: DeviceState) -> Weights:
        bundle = self.context.store.served_folder()
        assert bundle
        return read_weights(bundle / WEIGHTS_FILE, self.context.package.spec.parameters)

    def close(self) -> None:
        self._peers.close()

    def _collect(self, order: Install) -> list[DeviceAction]:
        release = read_release(order.release)
        named = release.version.round
        if named < max(self._rules.latest_round, self._peers.checkpoint.turn.round):
            why = (
                f"this device has no bundle of round {named}, and hosts keep only their newest "
                "experts. `edgefl gateway extend` leads to a new release"
            )
            return [RefuseRelease(order.release, EdgeflError(why))]
        bundle = self.context.store.folder_for(release)
        self._collecting = order, ExpertCollector(self._peers, bundle, self._without())
        self._collecting[1].start()
        return []

    def _collected(self) -> list[DeviceAction]:
        if self._collecting is None or self._collecting[1].is_alive():
            return []
        (order, collector), self._collecting = self._collecting, None
        if collector.error is None:
            return [order._replace(model=None)]
        if isinstance(collector.error, EdgeflError):
            return [RefuseRelease(order.release, collector.error)]
        raise collector.error

    def _without(self) -> set[str]:
        """The routers have learned to do without a host that was lost before the last turn."""
        pool, last, owner = self._rules.pool, self._peers.checkpoint.turn, self.context.owner
        # A simulation scores weights alone, which do not say that an expert is missing.
        lost = set(last.without) - pool.present if pool and not owner.strict else set()
        return lost | set(owner.without)

    def _take_turn(self, done: int, examples: Examples) -> int:
        """Returns the steps that it took."""
        from edgefl.methods.pooled_experts.turn import Turn

        peers, job, started = self._peers, self.job, time.monotonic()
        moved_before, ends_at = peers.calling.moved_bytes, started + job.round.deadline_s
        backbone, turns = peers.backbone()
        experts = RemoteExperts(job, self.name, peers.pool().placement, peers.exchange)
        peers.host.serve(self.name, pack(Begin(done + 1)))  # loads its own experts
        turn = Turn(self.name, done + 1, experts, peers.pool, lambda: time.monotonic() > ends_at)
        seed = derive_seed(job.seed, self.name, done + 1)
        progress = job.progress(done)
        backbone, loss = turn.take(self._trainer(experts), backbone, examples, seed, progress)
        moved, silent = peers.calling.moved_bytes - moved_before, tuple(sorted(turn.silent))
        report = pack(TurnReport(1, weights_sha256(backbone), turns + 1, moved, silent))
        without = tuple(sorted(peers.pool().hosts - experts.hosts))
        peers.checkpoint.save_turn(backbone, LastTurn(done + 1, turns + 1, loss, report, without))
        return len(turn.losses)

    def _trainer(self, experts: RemoteExperts | None) -> Trainer:
        from edgefl.methods.pooled_experts.model.routing import backbone_trainer

        package, options = self._peers.package, self._options
        limit_mb = options.memory_limit_mb
        if limit_mb and (share := self._peers.host.share):
            # The trainer sees what the experts take at rest, but not what a step adds to that.
            limit_mb -= math.ceil(len(share.experts) * Footprint.of(package).step_bytes / MB)
        return backbone_trainer(
            package,
            experts,
            threads=options.threads,
            memory_limit_mb=limit_mb,
            choices=Choices(package.folder.parent / CHOICES),
        )
