"""A round of pooled experts: the devices take turns, and report only that they have."""

import hashlib
from collections.abc import Callable, Iterable

import numpy as np

from edgefl.codecs import PayloadError
from edgefl.methods.pooled_experts import FINGERPRINT
from edgefl.methods.pooled_experts.records import TurnReport
from edgefl.methods.pooled_experts.settings import PooledSettings
from edgefl.rounds.gateway_state import GatewayAction
from edgefl.rounds.open_round import Opening, OpenRound
from edgefl.rounds.rollout import Rollout
from edgefl.rounds.roster import Roster
from edgefl.wire.errors import Dropped
from edgefl.wire.keys import unpack
from edgefl.wire.messages import Release, Update
from edgefl_models.weights import Weights

# A device ends its turn at the deadline. Only one that hangs has it taken away.
DEADLINES_PER_TURN = 2


class PooledRound(OpenRound):
    """A round in which the devices take turns.

    Its notes count each backbone's turns. `doubt` hears of the hosts that a turn lost.
    """

    def __init__(self, opening: Opening, doubt: Callable[[Iterable[str]], None]) -> None:
        super().__init__(opening)
        self.turn = ""
        self.moved_bytes = 0
        self._turns = dict(opening.notes)
        self._backbones: dict[str, bytes] = {}
        self._turn_ends_at, self._doubt = 0.0, doubt

    @property
    def quorum(self) -> int:
        """Each device trains a model of its own, so none can speak for the others."""
        return self._job.round.quorum or len(self.chosen) // 2 + 1

    @property
    def awaited(self) -> set[str]:
        return {self.turn} & super().awaited

    def awaits(self, device: str) -> bool:
        return device in self.awaited

    def choose(self, available: set[str], now: float) -> set[str]:
        if self.awaited and now >= self._turn_ends_at:
            self.excuse(self.turn, now)
        super().choose(available, now)
        if self.awaited:
            return set()
        members = self._roster.members
        # After a restart of the gateway, a device may be in the middle of its turn.
        self.turn = min(
            super().awaited,
            key=lambda name: (members[name].status.activity != "training", name),
            default="",
        )
        allowed_s = (
            DEADLINES_PER_TURN * self._job.round.deadline_s
            + PooledSettings.of(self._job).patience_s
        )
        self._turn_ends_at = now + allowed_s
        return self.awaited

    def may_close(self, now: float) -> bool:
        return len(self.held) >= self.quorum and not super().awaited

    def _add(self, device: str, update: Update) -> None:
        try:
            report = unpack(update.payload, TurnReport)
        except Dropped as why:
            raise PayloadError(str(why)) from why
        self._backbones[device], self._turns[device] = report.backbone_sha256, report.turns
        self.moved_bytes += report.moved_bytes
        self._doubt(report.silent)

    def mean(self) -> Weights:
        digest = hashlib.sha256(b"".join(self._backbones[n] for n in sorted(self._backbones)))
        return {FINGERPRINT: np.frombuffer(digest.digest(), np.int8).astype(np.float32)}

    def notes(self) -> dict[str, float]:
        return self._turns


class PooledRollout(Rollout):
    """The rollout of a pool. It ends only when all have collected, as a host may then leave."""

    def is_due(self, done: int) -> bool:
        return self.trial is not None or (done > self.releases.decided and done >= self._job.rounds)

    def _follow_trial(self, trial: Release, roster: Roster, now: float) -> list[GatewayAction]:
        members = roster.members
        self.canaries = {name for name, member in members.items() if member.present}
        collected = {name for name in members if members[name].status.release == trial.number}
        overdue = now >= self._began_at + self._job.round.deadline_s
        # Each model is its device's own, so one that cannot be collected holds no other back.
        over = collected and (overdue or self.canaries <= collected)
        return [self._conclude(trial, "")] if over else []
