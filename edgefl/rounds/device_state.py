"""What a device stores, and what its rules ask the program to do.

Actions are carried out in order, and each save must be on disk before the next action.
"""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from msgspec import Struct

from edgefl.codecs import LinearCodec, PayloadError
from edgefl.rounds.strategy import Strategy
from edgefl.wire.keys import Signed
from edgefl.wire.messages import Call, Ending, Message, Step, Trial, Update, Version
from edgefl_models.errors import EdgeflError
from edgefl_models.weights import Weights


class LastRelease(Struct, frozen=True):
    """The newest release that the device has handled. `refusal` says why it is not served."""

    number: int = 0
    refusal: str = ""
    trial: Trial | None = None


@dataclass
class DeviceState:
    """A device's stored state, as its rules see it.

    `bundled` holds the versions whose bundles are on disk. `offered` is the latest round from whose
    weights it has sent an update. `masked` is the same under masks, in any job, and `masks` is
    its record of secure aggregation.
    """

    version: Version
    weights: Weights
    memory: Weights
    pending: Update | None
    release: LastRelease
    ending: Ending | None = None
    bundled: tuple[Version, ...] = ()
    offered: int = -1
    masks: bytes = b""
    masked: int = -1


class Pause(NamedTuple):
    """A reason not to train. A `frozen` device also stores nothing, and only sends heartbeats."""

    reason: str
    frozen: bool = False


class Tell(NamedTuple):
    """An order to send a message to the gateway."""

    message: Message


class SaveStep(NamedTuple):
    """An order to save a step, with the weights that it leads to."""

    step: Step
    weights: Weights


class SaveSnapshot(NamedTuple):
    """An order to save weights to which no saved step leads."""

    version: Version
    weights: Weights


class SavePending(NamedTuple):
    """An order to save all in one transaction. A memory or masks of None stay as they are."""

    pending: Update | None
    memory: Weights | None
    masks: bytes | None = None


class SaveMasks(NamedTuple):
    """An order to save the device's record of secure aggregation, in place of the last."""

    masks: bytes


class SaveEnding(NamedTuple):
    """An order to save whether, and how, the job has ended."""

    ending: Ending | None


class Contribution(NamedTuple):
    """A device's update, and its memory once that is on its way."""

    update: Update
    memory: Weights


class Train(NamedTuple):
    """An order to train, apart from the network loop. The program answers with `on_trained`.

    With `fresh_draws`, it must not repeat the update that the job's seed would give.
    """

    call: Call
    weights: Weights
    memory: Weights
    fresh_draws: bool = False

    def check(self, strategy: Strategy) -> None:
        """Raises EdgeflError if no update could answer the call, before any is paid for."""
        codec = strategy.up
        try:
            if bool(self.call.weight) != isinstance(codec, LinearCodec):
                raise PayloadError("only one of them is for a sum")
            if isinstance(codec, LinearCodec):
                codec.ring(self.call.plan)
        except PayloadError as error:
            raise EdgeflError(
                f"The gateway's call does not fit the job's codec: {error}. Run the same edgefl "
                "on both."
            ) from error

    def contribution(
        self, strategy: Strategy, trained: Weights, rows: int, loss: float | None
    ) -> Contribution:
        call, base, device = self.call, self.call.base, strategy.device
        if call.weight:
            payload, memory = device.project(
                self.weights, self.memory, trained, call.plan, call.weight
            )
            name = name_of(call) + hashlib.sha256(payload).digest()[:8]
        else:
            payload, memory = device.update(self.weights, self.memory, trained, call.plan)
            name = hashlib.sha256(b"%d" % base.round + base.sha256 + payload).digest()[:16]
        return Contribution(Update(name, base, rows, loss, payload), memory)


def name_of(call: Call) -> bytes:
    """How the id of an update begins that was made for this call's sum."""
    return hashlib.sha256(msgspec.msgpack.encode(call)).digest()[:16]


class Install(NamedTuple):
    """An order to build and check a bundle. The program answers with `on_installed`.

    Without a model, the bundle is one that the device has kept. `shared` is the weights that the
    model is from, as the release's hash covers them.
    """

    release: Signed
    model: Weights | None
    on_trial: bool = False
    shared: Weights | None = None


class RefuseRelease(NamedTuple):
    """An order to record that a release cannot be served. The answer is `on_installed`."""

    release: Signed
    why: Exception


DeviceAction = (
    Tell
    | SaveStep
    | SaveSnapshot
    | SavePending
    | SaveMasks
    | SaveEnding
    | Train
    | Install
    | RefuseRelease
)
