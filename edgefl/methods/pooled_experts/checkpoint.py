"""The device's backbone and hosted experts on disk. No other party has a copy of them."""

import threading
from collections.abc import Iterable
from contextlib import closing

from msgspec import Struct, structs

from edgefl.methods.pooled_experts.model.layout import BackbonePackage, Expert
from edgefl.roles.device import METHOD_STATE, DeviceFolder
from edgefl.storage.database import Database
from edgefl.storage.tensors import NOTHING, TensorFiles
from edgefl.transport.calls.calling import Closed
from edgefl_models.weights import Weights


class LastTurn(Struct, frozen=True):
    """A device's latest turn. `without` names the hosts that its last step had to do without."""

    round: int = 0
    turns: int = 0
    loss: float = 0.0
    report: bytes = b""
    without: tuple[str, ...] = ()


class _Kept(Struct, frozen=True):
    """Names the files in use: one for each expert, so that no more than one is ever copied."""

    backbone: str = NOTHING
    turn: LastTurn = LastTurn()
    experts: dict[Expert, str] = {}


class PoolCheckpoint:
    """A device's backbone and experts on disk, for any thread."""

    def __init__(self, store: DeviceFolder, package: BackbonePackage, seed: int) -> None:
        (store.folder / METHOD_STATE).mkdir(mode=0o700, exist_ok=True)
        self._files, self._database = TensorFiles(store.folder / METHOD_STATE), store.database.path
        self._package, self._seed = package, seed
        self._kept = store.database.get(METHOD_STATE, _Kept) or _Kept()
        self._lock, self._closed = threading.Lock(), False

    @property
    def turn(self) -> LastTurn:
        return self._kept.turn

    def backbone(self) -> Weights:
        with self._lock:
            return self._files.load(self._kept.backbone) or self._package.initial_weights(
                self._seed
            )

    def expert(self, expert: Expert) -> Weights:
        with self._lock:
            saved = self._files.load(self._kept.experts.get(expert, NOTHING))
        return saved or self._package.initial_expert(expert, self._seed)

    def save_turn(self, backbone: Weights, turn: LastTurn) -> None:
        with self._lock:
            self._commit(backbone=self._files.save(backbone), turn=turn)

    def save_experts(self, experts: Iterable[tuple[Expert, Weights]]) -> None:
        with self._lock:
            self._commit(experts={expert: self._files.save(own) for expert, own in experts})

    def close(self) -> None:
        """A turn that is still running must not write over what a later job keeps here."""
        with self._lock:
            self._closed = True

    def _commit(self, **changes: object) -> None:
        if self._closed:
            raise Closed
        kept = structs.replace(self._kept, **changes)
        with closing(Database(self._database)) as database:
            database.put(METHOD_STATE, kept)
        self._kept = kept
        self._files.keep_only({kept.backbone, *kept.experts.values()})
