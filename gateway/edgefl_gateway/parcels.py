"""`gateway pack` and `gateway unpack`: a job's messages as sealed files."""

from collections.abc import Sequence
from pathlib import Path

import safetensors.numpy

from edgefl.codecs import PayloadError
from edgefl.methods import check_takes_parcels
from edgefl.roles.gateway import GatewayRole
from edgefl.rounds.gateway_state import Releases
from edgefl.rounds.recalling import served_release
from edgefl.storage.lock import interrupting
from edgefl.storage.parcel_files import MAX_BYTES, read_parcel, write_parcel
from edgefl.wire.errors import Dropped
from edgefl.wire.gateway_channel import GatewayChannel
from edgefl.wire.messages import Hello, Snapshot, read_release
from edgefl.wire.parcels import Delivery, open_upload, seal_delivery
from edgefl_gateway.admission import Admission
from edgefl_gateway.earlier_jobs import SERVED_ARCHIVE, releases_to_offer
from edgefl_gateway.jobs import max_update_bytes
from edgefl_gateway.store import PACKAGE_ARCHIVE, GatewayStore
from edgefl_models.errors import EdgeflError


def pack(store: GatewayStore, device: str, path: Path) -> int | None:
    """Returns the number of the release in the parcel. Only an enrolled device gets one."""
    check_takes_parcels(store.assignment().job)
    with interrupting(store.folder):  # so that no file is pruned while it is read
        if (known := store.registration(device)) is None:
            raise EdgeflError(f"No device is called {device!r}. Invite it first.")
        if known.bar:
            raise EdgeflError(f"Nothing can be packed for {device}: {known.bar}.")
        setup, offer, counted = store.setup(), Admission(store).offer, store.progress().counted
        releases = releases_to_offer(store) if known.keys else Releases()
        signed, snapshot, archive = releases.current, None, b""
        if (carried := None if signed else releases.carried_over) and carried.archive:
            archive = (store.job_folder() / SERVED_ARCHIVE).read_bytes()
        if signed:
            store.role().check_model(last_round=False)
            tensors = safetensors.numpy.save(store.released_weights())
            snapshot = Snapshot(read_release(signed).version, tensors)
        if offer.package_bytes + (len(snapshot.tensors) if snapshot else len(archive)) > MAX_BYTES:
            raise EdgeflError("This model is too large for a parcel, which holds 2 GB.")
        package = (store.job_folder() / PACKAGE_ARCHIVE).read_bytes()
    upload = counted[device].id if device in counted else None
    delivery = Delivery(
        offer, package, upload, signed, snapshot, carried, archive, releases.withdrawn
    )
    key = known.keys or known.secret
    write_parcel(
        path, seal_delivery(delivery, setup.fleet, device, setup.identity, setup.certificate, key)
    )
    return served.number if (served := served_release(releases)) else None


def unpack(store: GatewayStore, paths: Sequence[Path]) -> list[str]:
    """Takes all of the files or none. Returns what became of each."""
    check_takes_parcels(store.assignment().job)
    with interrupting(store.folder):
        role, max_bytes = store.role(), max_update_bytes(store.strategy().shapes)
        try:
            with store.database.transaction():
                return [_take(store, role, path, max_bytes) for path in paths]
        finally:
            store.prune()


def _take(store: GatewayStore, role: GatewayRole, path: Path, max_bytes: int) -> str:
    setup, assignment = store.setup(), store.assignment()
    parcel = read_parcel(path, max_bytes)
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
            return f"{device} is enrolled, and sends no upload."
        if (upload.job, upload.package) != (assignment.number, assignment.package):
            raise Dropped("stale", "it was trained for another job")
        return role.take_upload(device, known.keys.signing, upload.update)
    except (Dropped, PayloadError) as error:
        raise EdgeflError(f"{path} is refused: {error}. No file was taken.") from error
