"""The one release of pooled experts. It tells each device to collect its own model."""

from edgefl.rounds.gateway_state import GatewayAction
from edgefl.rounds.rollout import Rollout
from edgefl.rounds.roster import Roster
from edgefl.wire.messages import Release


class PooledRollout(Rollout):
    """The job ends only when all have collected, as a host may leave at its end."""

    def is_due(self, done: int) -> bool:
        return self.trial is not None or (done > self.releases.settled and done >= self._job.rounds)

    def _follow_trial(self, trial: Release, roster: Roster, now: float) -> list[GatewayAction]:
        members = roster.members
        self.canaries = {name for name, member in members.items() if member.present}
        settled = {name for name in members if members[name].status.release == trial.number}
        overdue = now >= self._began_at + self._job.round.deadline_s
        # Each model is its device's own, so one that cannot be collected holds no other back.
        over = settled and (overdue or self.canaries <= settled)
        return [self._conclude(trial, "")] if over else []
