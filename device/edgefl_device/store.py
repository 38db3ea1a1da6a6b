"""The device's folder.

The weights are a checkpoint and the steps since, so that a round writes kilobytes of them.
"""

import hashlib
import logging
import shutil
from pathlib import Path

from msgspec import Struct, structs

from edgefl.methods.method import Method
from edgefl.rounds.device_state import DeviceState, LastRelease
from edgefl.storage.database import Damaged, Database
from edgefl.storage.tensors import NOTHING, TensorFiles
from edgefl.wire.invitation import Invitation
from edgefl.wire.keys import Certificate, Identity
from edgefl.wire.messages import Offer, Step, Update, Version
from edgefl_models.blueprint import WEIGHTS_FILE
from edgefl_models.errors import EdgeflError
from edgefl_models.weights import Weights, weights_sha256

log = logging.getLogger(__name__)

DATABASE = "device.db"
KIT = "kit"
TENSORS = "tensors"
RELEASES = "releases"
SPOOL = "spool"

STEPS_PER_CHECKPOINT = 32


class Membership(Struct, frozen=True):
    """`certificate` and `offer` come with the gateway's first welcome."""

    invitation: Invitation
    identity: Identity
    certificate: Certificate | None = None
    offer: Offer | None = None


class Standing(Struct, frozen=True):
    """Names the files in use. Without a checkpoint, the steps start from the job's seed."""

    version: Version | None = None
    checkpoint: str = NOTHING
    memory: str = NOTHING
    release: LastRelease = LastRelease()
    served: int = 0
    served_round: int = 0
    served_sha256: bytes = b""


class Store:
    def __init__(self, folder: Path, *, create: bool = False) -> None:
        if create:
            (folder / TENSORS).mkdir()
            (folder / RELEASES).mkdir()
        elif not (folder / DATABASE).is_file():
            raise EdgeflError(
                f"{folder} is not a device's folder: it has no {DATABASE}. "
                "Make one with `edgefl device enrol`."
            )
        self.folder = folder
        self.database = Database(folder / DATABASE, create=create)
        self._tensors = TensorFiles(folder / TENSORS)

    def membership(self) -> Membership:
        return self.database.require("membership", Membership)

    def save_membership(self, membership: Membership) -> None:
        self.database.put("membership", membership)

    def standing(self) -> Standing:
        return self.database.get("standing", Standing) or Standing()

    def bundle(self, number: int) -> Path:
        return self.folder / RELEASES / str(number)

    def state(self, method: Method) -> DeviceState:
        """A damaged bundle, weights or residual is dropped: the gateway has what matters."""
        self._check_served()
        standing, memory = self.standing(), {}
        try:
            version, weights = self._weights(standing, method)
        except Damaged as damage:
            log.warning("%s is damaged; fetching the weights again", damage.path)
            self.save_snapshot(None, {})
            version, weights = self._weights(self.standing(), method)
        try:
            memory = self._tensors.load(standing.memory)
        except Damaged as damage:
            log.warning("%s is damaged; going on without the residual", damage.path)
        if standing.version is None:
            self._update(version=version)
        pending = self.database.get("pending", Update)
        return DeviceState(version, weights, memory, pending, standing.release)

    def save_step(self, step: Step, weights: Weights) -> None:
        sizes = self.database.sizes("step").values()
        weights_bytes = sum(tensor.nbytes for tensor in weights.values())
        if len(sizes) >= STEPS_PER_CHECKPOINT or sum(sizes) + len(step.payload) >= weights_bytes:
            self.save_snapshot(step.version, weights)
            return
        with self.database.transaction():
            self.database.put("step", step, step.version.round)
            self._update(version=step.version)

    def save_snapshot(self, version: Version | None, weights: Weights) -> None:
        checkpoint = self._tensors.save(weights)
        with self.database.transaction():
            self.database.delete("step")
            self._update(version=version, checkpoint=checkpoint)
        self._prune()

    def save_pending(self, pending: Update | None, memory: Weights | None) -> None:
        changes = {} if memory is None else {"memory": self._tensors.save(memory)}
        with self.database.transaction():
            if pending:
                self.database.put("pending", pending)
            else:
                self.database.delete("pending")
            self._update(**changes)
        self._prune()

    def save_release(self, release: LastRelease, round_number: int) -> None:
        """The bundle served before stays, as a reader may still be opening it."""
        before = self.standing().served
        if release.refusal:
            self._update(release=release)
            return
        self._update(
            release=release,
            served=release.number,
            served_round=round_number,
            served_sha256=self._bundle_sha256(release.number),
        )
        for path in (self.folder / RELEASES).iterdir():
            if path not in (self.bundle(before), self.bundle(release.number)):
                shutil.rmtree(path)

    def _check_served(self) -> None:
        standing = self.standing()
        if standing.served and standing.served_sha256 != self._bundle_sha256(standing.served):
            log.warning("%s is damaged; fetching the release again", self.bundle(standing.served))
            self._update(release=LastRelease(), served=0)

    def _bundle_sha256(self, number: int) -> bytes:
        path = self.bundle(number) / WEIGHTS_FILE
        return hashlib.sha256(path.read_bytes()).digest() if path.exists() else b""

    def _weights(self, standing: Standing, method: Method) -> tuple[Version, Weights]:
        weights = self._tensors.load(standing.checkpoint) or method.first_weights()
        for step in self.database.all("step", Step).values():
            weights = method.apply(weights, step.payload)
        version = standing.version or Version(0, weights_sha256(weights))
        if weights_sha256(weights) != version.sha256:
            raise Damaged(self.database.path, "its weights fail their hash")
        return version, weights

    def _update(self, **changes: object) -> None:
        if changes:
            self.database.put("standing", structs.replace(self.standing(), **changes))

    def _prune(self) -> None:
        standing = self.standing()
        self._tensors.keep_only({standing.checkpoint, standing.memory})
