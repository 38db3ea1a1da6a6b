"""Turns a release into the bundle that is served, if it proves to be the gateway's model."""

import logging

from edgefl.rounds.device_state import Install, LastRelease
from edgefl.wire.errors import Dropped
from edgefl.wire.messages import Release, read_release
from edgefl_device.store import Membership, Store
from edgefl_models.bundle import write_bundle
from edgefl_models.errors import EdgeflError
from edgefl_models.files import new_folder
from edgefl_models.kit import Kit

log = logging.getLogger(__name__)


def install(
    order: Install, store: Store, membership: Membership, kit: Kit, *, personal: bool
) -> LastRelease:
    """A refused release leaves the one before it in place."""
    from edgefl_models.serving import Predictor

    assert membership.certificate and membership.offer
    release, refusal = read_release(order.release), ""
    try:
        order.release.verified(membership.certificate.keys.signing, "release", Release)
        if release.kit != membership.offer.kit:
            raise EdgeflError("it is for another model")
        with new_folder(store.bundle(release.number)) as folder:
            write_bundle(kit, order.model, folder)
            if not (personal or Predictor(folder, threads=1).matches(release.probe)):
                raise EdgeflError("its outputs here differ from the gateway's")
        log.info("serving release %d, from round %d", release.number, release.version.round)
    except (Dropped, EdgeflError) as error:
        refusal = f"release {release.number} was refused: {error}"
        log.warning("%s", refusal)
    outcome = LastRelease(release.number, release.final, refusal)
    store.save_release(outcome, release.version.round)
    return outcome
