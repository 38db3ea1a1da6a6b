"""`device enrol`: makes a device's keys, and shows them to the gateway."""

import time
from contextlib import closing
from pathlib import Path

from edgefl.storage.exporting import is_vacant
from edgefl.storage.lock import locked
from edgefl.transport.address import parse_address
from edgefl.transport.connection import Connection
from edgefl.transport.events import Events
from edgefl.transport.link import Connected, Packet
from edgefl.wire.invitation import Invitation
from edgefl.wire.keys import Identity
from edgefl.wire.messages import Status
from edgefl_device.session import Contact, Session
from edgefl_device.store import DATABASE, Membership, Store
from edgefl_models.errors import EdgeflError
from edgefl_models.files import new_folder

WAIT_FOR_GATEWAY_S = 8.0


def prepare_folder(folder: Path, invitation: Invitation) -> None:
    """Saves the keys before anyone sees them, so enrolling can be repeated after a crash."""
    if (folder / DATABASE).exists():
        store = Store(folder)
        with closing(store.database):
            known = store.membership()
            if known.invitation == invitation:
                return
            if known.certificate is not None:
                raise EdgeflError(
                    f'{folder} already belongs to device "{known.invitation.device}" of '
                    f"{known.invitation.fleet}. Name a new folder."
                )
            with locked(folder):
                store.save_membership(Membership(invitation, known.identity))
        return
    if not is_vacant(folder):
        raise EdgeflError(f"{folder} exists and is not empty. Name a new folder for the device.")
    with new_folder(folder) as building:
        building.chmod(0o700)
        store = Store(building, create=True)
        with closing(store.database):
            store.save_membership(Membership(invitation, Identity.generate()))


def enrol(folder: Path, invitation: Invitation) -> bool:
    """False if the gateway did not answer. `device run` then finishes the enrolment."""
    address = parse_address(invitation.broker, invitation.authority)
    Connection(address, "", (), lambda topic, payload: None).close()
    prepare_folder(folder, invitation)
    store, events = Store(folder), Events()
    with closing(store.database):
        if store.membership().certificate is not None:
            return True
        session = Session(store, events, lambda: None)
        deadline = time.monotonic() + WAIT_FOR_GATEWAY_S
        with locked(folder), session.link, closing(events):
            while (now := time.monotonic()) < deadline:
                session.on_tick(now)
                event = events.next()
                heard = session.handle(event) if isinstance(event, Packet | Connected) else None
                if isinstance(heard, Contact):
                    session.send(Status("stopped", serial=session.first_serial or 0))
                    return True
    return False
