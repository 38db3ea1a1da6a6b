"""What a regional gateway commits beyond any other, and what its rules ask of it."""

from dataclasses import dataclass

from msgspec import Struct

from edgefl.rounds.device_state import LastRelease
from edgefl.rounds.gateway_state import GatewayState, JobProgress, RoleAction
from edgefl.wire.messages import Ending, Message, Update
from edgefl_models.weights import Weights


class UplinkState(Struct, frozen=True):
    """Where a regional gateway stands with its root."""

    pending: Update | None = None
    release: LastRelease = LastRelease()
    ending: Ending | None = None


@dataclass(frozen=True)
class SaveUplink(RoleAction):
    """An order to save all this at once, before later actions. A memory of None stays as it is."""

    uplink: UplinkState
    progress: JobProgress
    memory: Weights | None


@dataclass(frozen=True)
class SkipTo(RoleAction):
    """An order to commit weights to which no step leads."""

    state: GatewayState


@dataclass(frozen=True)
class TellRoot(RoleAction):
    """An order to send a message to the root."""

    message: Message
