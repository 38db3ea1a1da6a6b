"""Opens a folder with its program's own store, and sums up all that it has committed."""

from contextlib import closing
from pathlib import Path

from edgefl.methods import method_of
from edgefl.uplink.offers import job_in
from edgefl_device.store import DeviceStore
from edgefl_gateway.store import GatewayStore
from edgefl_models.errors import EdgeflError
from edgefl_models.package import ModelPackage
from edgefl_models.weights import weights_sha256


def open_gateway(folder: Path) -> object:
    store = GatewayStore(folder)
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
    store = DeviceStore(folder)
    with closing(store.database):
        store.database.check()
        membership, standing = store.membership(), store.standing()
        if standing.version is None:
            if (folder / "kit").exists():
                ModelPackage(folder / "kit")
            return membership
        assert membership.offer
        job, package = job_in(membership.offer), ModelPackage(folder / "kit")
        state = store.state(method_of(job).strategy(package))
        if store.standing() != standing or (standing.memory and not state.memory):
            raise EdgeflError("the store had to repair it")
        bundle = store.path_of(standing.served).iterdir() if standing.served else ()
        files = {
            path.relative_to(folder): path.read_bytes()
            for path in sorted((*bundle, *package.folder.iterdir()))
        }
        tensors = weights_sha256(state.weights), weights_sha256(state.memory)
        return membership, standing, state.version, tensors, state.pending, files
