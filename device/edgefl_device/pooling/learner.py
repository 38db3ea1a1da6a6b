"""The device's turns: its backbone on its data, with the pool's experts."""

from __future__ import annotations

import hashlib
import logging
import math
import time
from typing import TYPE_CHECKING, Any

from edgefl.methods.pooled_experts.checkpoint import LastTurn
from edgefl.methods.pooled_experts.peers import Peers
from edgefl.methods.pooled_experts.placement import MB, Footprint
from edgefl.methods.pooled_experts.records import Begin, TurnReport, pack
from edgefl.methods.pooled_experts.remote import RemoteExperts
from edgefl.privacy.ledger import Ledger
from edgefl.rounds.device_state import Contribution, Train
from edgefl.seeds import derive_seed
from edgefl.wire.messages import Update
from edgefl_device.learner import Learner, TrainingResult
from edgefl_device.store import CHOICES
from edgefl_models.examples import Examples
from edgefl_models.training.choices import Choices
from edgefl_models.weights import weights_sha256

if TYPE_CHECKING:
    from edgefl_models.training.trainer import Trainer

log = logging.getLogger(__name__)


class PooledLearner(Learner):
    def __init__(self, peers: Peers, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._peers = peers
        self._checked = False

    def _prepare(self) -> None:
        """Loads torch, and finds out whether the backbone fits, before any device waits for it."""
        if not self._checked:
            self._trainer(None)
            self._checked = True

    def _train(
        self, order: Train, examples: Examples, ledger: Ledger | None, outcome: TrainingResult
    ) -> TrainingResult:
        from edgefl.methods.pooled_experts.turn import Overtaken

        base, checkpoint = order.call.base, self._peers.checkpoint
        outcome = outcome._replace(told_rows=len(examples))
        # After a crash the turn may be on disk already, and the hosts have its gradients.
        if checkpoint.turn.round != base.round + 1:
            self._accounts.note_unprotected()
            try:
                outcome = outcome._replace(examples_per_s=self._take_turn(base.round, examples))
            except Overtaken:
                log.warning("the turn has gone to another device")
                return outcome
        turn = checkpoint.turn
        name = hashlib.sha256(b"%d" % base.round + turn.report).digest()[:16]
        update = Update(name, base, len(examples), turn.loss, turn.report)
        return outcome._replace(contribution=Contribution(update, {}))

    def _take_turn(self, done: int, examples: Examples) -> int:
        """Returns its speed, in examples a second."""
        from edgefl.methods.pooled_experts.turn import Turn

        peers, job, started = self._peers, self._job, time.monotonic()
        moved_before, ends_at = peers.calling.moved_bytes, started + job.round.deadline_s
        backbone, turns = peers.backbone()
        experts = RemoteExperts(job, self._name, peers.pool().deal, peers.exchange)
        peers.host.serve(self._name, pack(Begin(done + 1)))  # loads its own experts
        turn = Turn(self._name, done + 1, experts, peers.pool, lambda: time.monotonic() > ends_at)
        seed = derive_seed(job.seed, self._name, done + 1)
        progress = job.progress(done)
        backbone, loss = turn.take(self._trainer(experts), backbone, examples, seed, progress)
        moved, silent = peers.calling.moved_bytes - moved_before, tuple(sorted(turn.silent))
        report = pack(TurnReport(1, weights_sha256(backbone), turns + 1, moved, silent))
        without = tuple(sorted(peers.pool().hosts - experts.hosts))
        peers.checkpoint.save_turn(backbone, LastTurn(done + 1, turns + 1, loss, report, without))
        return self._speed(len(turn.losses), examples, started)

    def _trainer(self, experts: RemoteExperts | None) -> Trainer:
        from edgefl.methods.pooled_experts.model.routing import backbone_trainer

        package, options = self._peers.package, self._source.training_thread.options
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
