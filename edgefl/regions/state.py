"""What a regional gateway commits beyond any other, and what its rules ask of it."""

from dataclasses import dataclass

from msgspec import Struct

from edgefl.rounds.device_state import LastRelease
from edgefl.rounds.gateway_state import GatewayState, JobProgress, Releases, RoleAction
from edgefl.wire.messages import Ending, Message, Release, Update
from edgefl_models.weights import Weights


class UplinkState(Struct, frozen=True):
    """Where a regional gateway stands with its root.

    `serves` is the root's number for what the region serves. `carried_over` is the region's own
    release that its devices had when the job began.
    """

    pending: Update | None = None
    release: LastRelease = LastRelease()
    ending: Ending | None = None
    serves: int | None = None
    carried_over: Release | None = None

    @property
    def served_number(self) -> int:
        if self.serves is None:  # stored without it
            return 0 if self.release.refusal else self.release.number
        return self.serves


@dataclass(frozen=True)
class SaveUplink(RoleAction):
    """An order to save all this at once, before later actions. What is None stays as it is."""

    uplink: UplinkState
    progress: JobProgress
    memory: Weights | None
    releases: Releases | None = None


@dataclass(frozen=True)
class SkipTo(RoleAction):
    """An order to commit weights to which no step leads."""

    state: GatewayState


@dataclass(frozen=True)
class TellRoot(RoleAction):
    """An order to send a message to the root."""

    message: Message
