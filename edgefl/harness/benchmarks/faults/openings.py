"""Opens a folder with its program's own store, and sums up all that it has committed."""

from contextlib import closing
from pathlib import Path
from pkgutil import resolve_name

import msgspec

from edgefl.job import Job
from edgefl.methods import make_method
from edgefl_models.errors import EdgeflError
from edgefl_models.kit import Kit
from edgefl_models.weights import weights_sha256

# By name, as the programs depend on this package and not the other way round.
_GATEWAY_STORE, _DEVICE_STORE = "edgefl_gateway.store:Store", "edgefl_device.store:Store"


def open_gateway(folder: Path) -> object:
    store = resolve_name(_GATEWAY_STORE)(folder)
    with closing(store.database):
        store.database.check()
        progress, weights, memory = store.state()
        release = store.book(), weights_sha256(store.released_weights())
        steps = [store.step(number) for number in sorted(store.step_sizes())]
        tensors = weights_sha256(weights), weights_sha256(memory)
        return (
            progress,
            tensors,
            release,
            steps,
            store.records(),
            store.devices(),
            [*store.audit.entries()],
        )


def open_device(folder: Path) -> object:
    store = resolve_name(_DEVICE_STORE)(folder)
    with closing(store.database):
        store.database.check()
        membership, standing = store.membership(), store.standing()
        if standing.version is None:
            if (folder / "kit").exists():
                Kit(folder / "kit")
            return membership
        job, kit = msgspec.json.decode(membership.offer.job, type=Job), Kit(folder / "kit")
        state = store.state(make_method(job, kit))
        if store.standing() != standing or (standing.memory and not state.memory):
            raise EdgeflError("the store had to repair it")
        bundle = store.path_of(standing.served).iterdir() if standing.served else ()
        files = {
            path.relative_to(folder): path.read_bytes()
            for path in sorted((*bundle, *kit.folder.iterdir()))
        }
        tensors = weights_sha256(state.weights), weights_sha256(state.memory)
        return membership, standing, state.version, tensors, state.pending, files
