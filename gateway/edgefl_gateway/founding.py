"""`gateway init`: makes the fleet's keys, and gives it its first job."""

import secrets
from contextlib import closing
from pathlib import Path

from edgefl.storage.exporting import is_vacant
from edgefl.wire.keys import Certificate, Identity
from edgefl_gateway.jobs import JobSource, assign, build_job
from edgefl_gateway.mosquitto import write_mosquitto
from edgefl_gateway.records import Broker, Setup
from edgefl_gateway.store import Store
from edgefl_models.errors import EdgeflError
from edgefl_models.files import new_folder


def new_fleet_name() -> str:
    return f"fleet-{secrets.token_hex(4)}"


def found_fleet(
    folder: Path, fleet: str, broker: Broker, source: JobSource, *, post_quantum: bool
) -> None:
    if not is_vacant(folder):
        raise EdgeflError(f"{folder} exists and is not empty. Name a new folder for the gateway.")
    root, identity = Identity.generate(), Identity.generate(post_quantum)
    certificate = root.signed("certificate", Certificate(fleet, 1, identity.public))
    setup = Setup(fleet, broker, root, identity, certificate, secrets.token_bytes(8))
    with new_folder(folder) as building:
        building.chmod(0o700)
        write_mosquitto(setup, building, folder)
        store = Store(building, create=True)
        with closing(store.database):
            store.database.put("setup", setup)
            store.audit.append("founding", fleet=fleet, root=root.public.signing.hex())
            assign(store, build_job(store, 1, source))
