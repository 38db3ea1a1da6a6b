"""What the gateway commits, and what its rules ask the program to do."""

from typing import NamedTuple

from msgspec import Struct

from edgefl.rounds.open_round import Counted
from edgefl.rounds.roster import Remembered
from edgefl.wire.errors import Dropped
from edgefl.wire.messages import Message, Step, Version
from edgefl_models.weights import Weights


class Progress(Struct, frozen=True):
    """`earlier` holds the versions from which a late update still counts."""

    version: Version
    earlier: tuple[Version, ...] = ()
    counted: dict[str, Counted] = {}
    members: dict[str, Remembered] = {}


class GatewayState(NamedTuple):
    progress: Progress
    weights: Weights
    memory: Weights


class Send(NamedTuple):
    recipient: str
    message: Message


class Commit(NamedTuple):
    """Must be on disk before any later action is carried out."""

    state: GatewayState
    step: Step
    devices: tuple[str, ...]
    loss: float
    seconds: float


class BuildRelease(NamedTuple):
    """The program signs and stores it, and answers with `on_release`."""

    number: int
    version: Version
    weights: Weights
    final: bool


class Opened(NamedTuple):
    round: int


class Reject(NamedTuple):
    sender: str
    why: Dropped


GatewayAction = Send | Commit | BuildRelease | Opened | Reject
