"""`gateway init`: fixes the job, builds the kit and makes the fleet's keys."""

import hashlib
import math
import secrets
import shutil
import zipfile
from contextlib import closing
from pathlib import Path

from edgefl.job import Job
from edgefl.methods import check_choices, make_method
from edgefl.rounds.gateway_state import GatewayState, Progress
from edgefl.storage.exporting import is_vacant
from edgefl.transport.address import parse_address
from edgefl.wire.chunks import MAX_MESSAGE_BYTES
from edgefl.wire.keys import Certificate, Identity
from edgefl.wire.messages import Version
from edgefl_gateway.store import KIT, KIT_ARCHIVE, Setup, Store
from edgefl_models.errors import EdgeflError
from edgefl_models.examples import load_examples
from edgefl_models.files import new_folder
from edgefl_models.kit import Kit
from edgefl_models.weights import Shapes, weights_sha256


def most_update_bytes(shapes: Shapes) -> int:
    """Room for every value as float32 and a plan, which no honest update exceeds."""
    return sum(4 * (math.prod(shape) + math.prod(shape[:-1])) for shape in shapes.values()) + 2**16


def found_fleet(
    folder: Path,
    job: Job,
    broker: str,
    *,
    authority: str = "",
    sample: Path | None = None,
    validation: Path | None = None,
    simulated: bool = False,
) -> Kit:
    check_choices(job, simulated=simulated)
    parse_address(broker)
    if not is_vacant(folder):
        raise EdgeflError(f"{folder} exists and is not empty. Name a new folder for the gateway.")
    # Imported late: it needs torch, and bad arguments should fail at once.
    from edgefl.kits import build_job_kit

    with new_folder(folder) as building:
        building.chmod(0o700)
        kit = build_job_kit(building / KIT, job, sample or validation)
        method = make_method(job, kit)
        if most_update_bytes(method.shapes) > MAX_MESSAGE_BYTES:
            raise EdgeflError(
                f"The model has {kit.trainable_parameters:,} trainable parameters, and a fleet "
                "carries about 55 million. Choose a smaller one, or train adapters."
            )
        fleet = f"fleet-{secrets.token_hex(4)}"
        root, identity = Identity.generate(), Identity.generate()
        setup = Setup(
            fleet,
            job,
            broker,
            authority,
            root,
            identity,
            root.signed("certificate", Certificate(fleet, 1, identity.public)),
            _archive(kit, building / KIT_ARCHIVE),
            _copy_validation(kit, validation, building) if validation else None,
        )
        weights = method.first_weights()
        store = Store(building, create=True)
        with closing(store.database):
            store.database.put("setup", setup)
            progress = Progress(Version(0, weights_sha256(weights)))
            store.commit(GatewayState(progress, weights, {}), None, [])
    return Kit(folder / KIT)


def _archive(kit: Kit, path: Path) -> bytes:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for file in sorted(kit.folder.iterdir()):
            archive.write(file, file.name)
    return hashlib.sha256(path.read_bytes()).digest()


def _copy_validation(kit: Kit, source: Path, folder: Path) -> str:
    load_examples(kit, source)
    if source.is_dir():
        return shutil.copytree(source, folder / "validation").name
    return shutil.copyfile(source, folder / f"validation{source.suffix}").name
