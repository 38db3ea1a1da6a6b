"""`device unpack` and `device pack`: a one-shot job's messages as sealed files."""

import queue
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from edgefl.methods import KNOWN_CODECS, make_strategy
from edgefl.rounds.device_state import Install, SaveSnapshot, Train
from edgefl.rounds.follower import Follower
from edgefl.rounds.strategy import Strategy
from edgefl.storage.parcel_files import check_destination, read_parcel, write_parcel
from edgefl.uplink.download import Download
from edgefl.uplink.offers import job_in
from edgefl.wire import topics
from edgefl.wire.device_channel import DeviceChannel
from edgefl.wire.errors import Dropped
from edgefl.wire.keys import Certificate
from edgefl.wire.messages import Call, Offer, Piece, Update
from edgefl.wire.parcels import Delivery, Upload, open_delivery, seal_upload
from edgefl_device.accounts import Accounts
from edgefl_device.installing import install
from edgefl_device.learner import DataSource, Learner, TrainingResult
from edgefl_device.store import PACKAGE, DeviceStore
from edgefl_models.errors import EdgeflError
from edgefl_models.examples import load_examples
from edgefl_models.package import ModelPackage

# Kept apart from the membership's, which also means that the gateway knows this device's keys.
CERTIFICATE = "parcel certificate"
# Outlives the pending update, which a verdict or a restore ends. Training again would give an
# upload that the gateway refuses or, once the privacy budget is spent, none.
PACKED = "packed upload"


class _Packed(Struct, frozen=True):
    """An upload, the job that it was trained for, and the key that it was packed with."""

    offer: Offer
    key: bytes
    update: Update


def unpack(store: DeviceStore, path: Path) -> str:
    """Takes the job, and serves the release if the parcel has a newer one."""
    delivery = _accept(store, path)
    if not (store.folder / PACKAGE).exists():
        download = Download(store.folder, delivery.offer)
        download.on_piece(Piece(download.held, delivery.package[download.held :]), 0.0)
        if not download.done:
            raise EdgeflError(f"{path}: the model's files fail their hash. Unpack it again.")
        store.forget_refusal()
    package = ModelPackage(store.folder / PACKAGE)
    method = make_strategy(job_in(delivery.offer), package)
    state = store.state(method)
    if state.pending and state.pending.id == delivery.counted:
        store.save_pending(None, None)
    if not (delivery.release and delivery.snapshot):
        return "Took the job. It has no release for this device yet."
    follower = Follower(method, state)
    for action in follower.offer(delivery.release) + follower.on_snapshot(delivery.snapshot):
        if isinstance(action, SaveSnapshot):
            store.save_snapshot(*action)
        elif isinstance(action, Install):
            install(action, store, package, None, personal=False)
    if (release := store.standing().release).refusal:
        raise EdgeflError(f"{path}: {release.refusal}.")
    return f"Release {release.number} is in place."


def pack(store: DeviceStore, path: Path, source: DataSource | None) -> bool:
    """Trains, unless it has an upload for this job. Returns whether the parcel holds one."""
    check_destination(path)
    membership, certificate = store.membership(), _newest_certificate(store)
    if not (membership.offer and certificate and (store.folder / PACKAGE).exists()):
        raise EdgeflError(
            f"{store.folder} has no job yet. Give it one with `edgefl device unpack`."
        )
    if not (job := job_in(membership.offer)).uploads_once:
        raise EdgeflError(f'Files are for method "one-shot". "{job.method}" needs a broker.')
    method = make_strategy(job, ModelPackage(store.folder / PACKAGE))
    terms = replace(membership.offer, era=b""), membership.identity.public.signing
    update, packed = store.state(method).pending, store.database.get(PACKED, _Packed)
    if not update and packed and (packed.offer, packed.key) == terms:
        update = packed.update
    if source and not update:
        update = _train(store, method, source)
    if update:
        store.database.put(PACKED, _Packed(*terms, update))
    channel = DeviceChannel(membership.invitation, membership.identity, membership.certificate)
    hello = channel.seal(topics.GATEWAY, channel.hello(KNOWN_CODECS, "edgefl"))
    upload = Upload(hello, membership.offer.number, membership.offer.package, update)
    write_parcel(
        path, seal_upload(upload, membership.invitation, membership.identity, certificate.keys)
    )
    return update is not None


def _accept(store: DeviceStore, path: Path) -> Delivery:
    membership, newest = store.membership(), _newest_certificate(store)
    try:
        delivery, certificate, enrolled = open_delivery(
            read_parcel(path), membership.invitation, membership.identity
        )
    except Dropped as dropped:
        raise EdgeflError(f"{path} is refused: {dropped}.") from dropped
    offer, known = delivery.offer, membership.offer or delivery.offer
    # A restore lowers the job's number, but raises the certificate's.
    older_job = offer.era == known.era and offer.number < known.number
    if older_job or (newest and certificate.number < newest.number):
        raise EdgeflError(f"{path} is older than what this device has. Pack a new one.")
    try:
        job_in(offer)
    except EdgeflError as error:
        raise EdgeflError(f"{path}: its job needs a newer edgefl: {error}.") from error
    if offer != membership.offer:
        store.adopt(offer)
    with store.database.transaction():
        store.database.put(CERTIFICATE, certificate)
        if enrolled:
            store.save_membership(
                replace(store.membership(), certificate=certificate, earlier=None)
            )
    return delivery


def _newest_certificate(store: DeviceStore) -> Certificate | None:
    known = filter(
        None, [store.membership().certificate, store.database.get(CERTIFICATE, Certificate)]
    )
    return max(known, key=lambda certificate: certificate.number, default=None)


def _train(store: DeviceStore, method: Strategy, source: DataSource) -> Update:
    membership, package, state = (
        store.membership(),
        ModelPackage(store.folder / PACKAGE),
        store.state(method),
    )
    assert membership.offer
    load_examples(package, source.path)  # so that a file without examples says why
    job, name = job_in(membership.offer), membership.invitation.device
    outcomes: queue.SimpleQueue[TrainingResult] = queue.SimpleQueue()
    accounts, package_hash = Accounts(store, job), membership.offer.package
    learner = Learner(name, job, package, package_hash, method, source, accounts, outcomes.put)
    learner.start(Train(Call(state.version, b""), state.weights, state.memory))
    if (outcome := outcomes.get()).error:
        raise outcome.error
    if outcome.abstains or outcome.contribution is None:
        raise EdgeflError(f"{name} has no upload: {outcome.abstains or 'it found no example'}.")
    store.save_pending(*outcome.contribution)
    return outcome.contribution.update
