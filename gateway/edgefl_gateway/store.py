"""The gateway's folder."""

from pathlib import Path

from msgspec import Struct

from edgefl.job import Job
from edgefl.rounds.catch_up import STEPS_KEPT
from edgefl.rounds.gateway_state import GatewayState, Progress
from edgefl.storage.database import Database
from edgefl.storage.tensors import TensorFiles
from edgefl.wire.gateway_channel import Registration
from edgefl.wire.keys import Identity, PublicKeys, Signed
from edgefl.wire.messages import Step
from edgefl_models.errors import EdgeflError
from edgefl_models.weights import Weights

DATABASE = "gateway.db"
KIT = "kit"
KIT_ARCHIVE = "kit.zip"
TENSORS = "tensors"
SPOOL = "spool"
SCRATCH = "scratch"

ROUNDS_KEPT = 100


class Setup(Struct, frozen=True):
    """What `init` fixed. `validation` is a path within the folder."""

    fleet: str
    job: Job
    broker: str
    authority: str
    root: Identity
    identity: Identity
    certificate: Signed
    kit: bytes
    validation: str | None = None


class Checkpoint(Struct, frozen=True):
    progress: Progress
    weights: str
    memory: str


class StoredRelease(Struct, frozen=True):
    signed: Signed
    weights: str


class RoundRecord(Struct):
    """Bytes are MQTT payload for the whole fleet, with a broadcast once per enrolled device."""

    round: int
    devices: int = 0
    seconds: float = 0.0
    loss: float | None = None
    up_bytes: int = 0
    down_bytes: int = 0
    score: float | None = None


class Store:
    def __init__(self, folder: Path, *, create: bool = False) -> None:
        if create:
            (folder / TENSORS).mkdir()
        elif not (folder / DATABASE).is_file():
            raise EdgeflError(
                f"{folder} is not a gateway's folder: it has no {DATABASE}. "
                "Make one with `edgefl gateway init`."
            )
        self.folder = folder
        self.database = Database(folder / DATABASE, create=create)
        self._tensors = TensorFiles(folder / TENSORS)
        self._enrolled: dict[str, Registration] = {}

    def setup(self) -> Setup:
        return self.database.require("setup", Setup)

    def progress(self) -> Progress:
        return self._checkpoint().progress

    def state(self) -> GatewayState:
        saved = self._checkpoint()
        load = self._tensors.load
        return GatewayState(saved.progress, load(saved.weights), load(saved.memory))

    def commit(self, state: GatewayState, step: Step | None, records: list[RoundRecord]) -> None:
        save, done = self._tensors.save, state.progress.version.round
        checkpoint = Checkpoint(state.progress, save(state.weights), save(state.memory))
        with self.database.transaction():
            self.database.put("checkpoint", checkpoint)
            if step:
                self.database.put("step", step, done)
            for record in records:
                self.database.put("round", record, record.round)
            self.database.delete("step", before=done - STEPS_KEPT + 1)
            self.database.delete("round", before=done - ROUNDS_KEPT + 1)
        self._prune()

    def save_records(self, records: list[RoundRecord]) -> None:
        with self.database.transaction():
            for record in records:
                self.database.put("round", record, record.round)

    def records(self) -> dict[int, RoundRecord]:
        return self.database.all("round", RoundRecord)

    def release(self) -> Signed | None:
        stored = self.database.get("release", StoredRelease)
        return stored.signed if stored else None

    def release_checkpoint(self, signed: Signed) -> None:
        """Makes the last committed weights the release."""
        self.database.put("release", StoredRelease(signed, self._checkpoint().weights))
        self._prune()

    def released_weights(self) -> Weights:
        return self._tensors.load(self.database.require("release", StoredRelease).weights)

    def step_sizes(self) -> dict[int, int]:
        return self.database.sizes("step")

    def step(self, round_number: int) -> Step:
        return self.database.require("step", Step, round_number)

    def registrations(self) -> dict[str, Registration]:
        return self.database.all("device", Registration)

    def registration(self, device: str) -> Registration | None:
        # An open invitation is read afresh, as `invite` may replace it while the gateway runs.
        found = self._enrolled.get(device) or self.database.get("device", Registration, device)
        if found and found.keys:
            self._enrolled[device] = found
        return found

    def enrol(self, device: str, keys: PublicKeys) -> None:
        if (invited := self.registration(device)) and invited.keys is None:
            self.database.put("device", invited._replace(keys=keys), device)

    def _checkpoint(self) -> Checkpoint:
        return self.database.require("checkpoint", Checkpoint)

    def _prune(self) -> None:
        checkpoint, release = self._checkpoint(), self.database.get("release", StoredRelease)
        released = release.weights if release else checkpoint.weights
        self._tensors.keep_only({checkpoint.weights, checkpoint.memory, released})
