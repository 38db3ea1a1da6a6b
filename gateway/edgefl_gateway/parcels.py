"""`gateway pack` and `gateway unpack`: a one-shot job's messages as sealed files."""

from collections.abc import Sequence
from pathlib import Path

import safetensors.numpy

from edgefl.codecs import PayloadError
from edgefl.methods import make_strategy
from edgefl.methods.one_shot.intake import with_upload, without_revoked
from edgefl.rounds.strategy import Strategy
from edgefl.storage.lock import interrupting
from edgefl.storage.parcel_files import MAX_BYTES, read_parcel, write_parcel
from edgefl.wire.errors import Dropped
from edgefl.wire.gateway_channel import GatewayChannel
from edgefl.wire.messages import Hello, Snapshot, read_release
from edgefl.wire.parcels import Delivery, open_upload, seal_delivery
from edgefl_gateway.admission import Admission
from edgefl_gateway.jobs import max_update_bytes
from edgefl_gateway.store import PACKAGE_ARCHIVE, GatewayStore
from edgefl_models.errors import EdgeflError


def pack(store: GatewayStore, device: str, path: Path) -> int | None:
    """Returns the number of the release in the parcel. Only an enrolled device gets one."""
    _check_job(store)
    with interrupting(store.folder):  # so that no file is pruned while it is read
        if (known := store.registration(device)) is None:
            raise EdgeflError(f"No device is called {device!r}. Invite it first.")
        if known.bar:
            raise EdgeflError(f"Nothing can be packed for {device}: {known.bar}.")
        setup, offer, counted = store.setup(), Admission(store).offer, store.progress().counted
        signed, snapshot = store.book().releases.current if known.keys else None, None
        if signed:
            tensors = safetensors.numpy.save(store.released_weights())
            snapshot = Snapshot(read_release(signed).version, tensors)
        if offer.package_bytes + (len(snapshot.tensors) if snapshot else 0) > MAX_BYTES:
            raise EdgeflError("This model is too large for a parcel, which holds 2 GB.")
        package = (store.job_folder() / PACKAGE_ARCHIVE).read_bytes()
    upload = counted[device].id if device in counted else None
    delivery, key = Delivery(offer, package, upload, signed, snapshot), known.keys or known.secret
    write_parcel(
        path, seal_delivery(delivery, setup.fleet, device, setup.identity, setup.certificate, key)
    )
    return read_release(signed).number if signed else None


def unpack(store: GatewayStore, paths: Sequence[Path]) -> list[str]:
    """Takes all of the files or none. Returns what became of each."""
    _check_job(store)
    with interrupting(store.folder):
        method = make_strategy(store.assignment().job, store.package())
        try:
            with store.database.transaction():
                return [_take(store, method, path) for path in paths]
        finally:
            store.prune()


def _take(store: GatewayStore, method: Strategy, path: Path) -> str:
    setup, assignment = store.setup(), store.assignment()
    parcel = read_parcel(path, max_update_bytes(method.shapes))
    try:
        upload, envelope = open_upload(parcel, setup.fleet, setup.identity)
        device = envelope.header.sender
        channel = GatewayChannel(setup.fleet, setup.identity, setup.certificate, store)
        if not isinstance(channel.open(device, upload.hello), Hello):
            raise Dropped("misshapen", "it holds no hello")
        known = store.registration(device)
        assert known and known.keys
        envelope.verify(known.keys)
        if upload.update is None:
            return f"{device} is enrolled, and sends no expert."
        if (upload.job, upload.package) != (assignment.number, assignment.package):
            raise Dropped("stale", "it was trained for another job")
        state = without_revoked(store.state(), store.enrolled())
        if counted := state.progress.counted.get(device):
            if counted.id != upload.update.id:
                raise Dropped("refused", f"{device} has an expert already")
            return f"The expert of {device} was in already."
        state = with_upload(state, method, device, known.keys.signing, upload.update)
    except (Dropped, PayloadError) as error:
        raise EdgeflError(f"{path} is refused: {error}. No file was taken.") from error
    store.keep_upload(state, device)
    return f"Took the expert of {device}."


def _check_job(store: GatewayStore) -> None:
    if not (job := store.assignment().job).uploads_once:
        raise EdgeflError(
            f'{store.folder}: files are for method "one-shot". "{job.method}" needs a broker.'
        )
