"""What a device stores, and what its rules ask the program to do.

Actions are carried out in order, and each save must be on disk before the next action.
"""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from edgefl.rounds.strategy import Strategy
from edgefl.wire.keys import Signed
from edgefl.wire.messages import Call, Ending, Message, Step, Trial, Update, Version
from edgefl_models.weights import Weights


class LastRelease(Struct, frozen=True):
    """The newest release that the device has dealt with. `refusal` says why it is not served."""

    number: int = 0
    refusal: str = ""
    trial: Trial | None = None


@dataclass
class DeviceState:
    """`bundled` holds the versions whose bundles are on disk.

    `offered` is the latest round from whose weights it has sent an update.
    """

    version: Version
    weights: Weights
    memory: Weights
    pending: Update | None
    release: LastRelease
    ending: Ending | None = None
    bundled: tuple[Version, ...] = ()
    offered: int = -1


class Pause(NamedTuple):
    """A paused device does not train. A `frozen` one also stores nothing and only heartbeats."""

    reason: str
    frozen: bool = False


class Tell(NamedTuple):
    message: Message


class SaveStep(NamedTuple):
    step: Step
    weights: Weights


class SaveSnapshot(NamedTuple):
    version: Version
    weights: Weights


class SavePending(NamedTuple):
    """Both in one transaction. A memory of None stays as it is."""

    pending: Update | None
    memory: Weights | None


class SaveEnding(NamedTuple):
    ending: Ending | None


class Contribution(NamedTuple):
    update: Update
    memory: Weights


class Train(NamedTuple):
    """The program trains apart from its network loop, and answers with `on_trained`.

    With `fresh_draws`, it must not repeat the update that the job's seed would give.
    """

    call: Call
    weights: Weights
    memory: Weights
    fresh_draws: bool = False

    def contribution(
        self, strategy: Strategy, trained: Weights, rows: int, loss: float | None
    ) -> Contribution:
        payload, memory = strategy.device.update(self.weights, self.memory, trained, self.call.plan)
        base = self.call.base
        digest = hashlib.sha256(b"%d" % base.round + base.sha256 + payload).digest()
        return Contribution(Update(digest[:16], base, rows, loss, payload), memory)


class Install(NamedTuple):
    """The program builds and checks the bundle, and answers with `on_installed`.

    Without a model, the bundle is one that the device has kept.
    """

    release: Signed
    model: Weights | None
    on_trial: bool = False


class RefuseRelease(NamedTuple):
    """The program records that a release cannot be served, and answers with `on_installed`."""

    release: Signed
    why: Exception


DeviceAction = (
    Tell | SaveStep | SaveSnapshot | SavePending | SaveEnding | Train | Install | RefuseRelease
)
