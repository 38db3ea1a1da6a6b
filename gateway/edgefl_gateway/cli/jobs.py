"""Commands that start and steer a job."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edgefl.console import ClientCertificate, ClientKey, Overrides
from edgefl_gateway.cli.options import Folder, JobFile, Sample, Validate
from edgefl_models.errors import EdgeflError

if TYPE_CHECKING:
    from edgefl_gateway.store import GatewayStore


def _leading(folder: Path) -> "GatewayStore":
    from edgefl_gateway.region.home import check_leads
    from edgefl_gateway.store import GatewayStore

    check_leads(store := GatewayStore(folder))
    return store


def _warn(text: str) -> None:
    if text:
        print(f"Warning: {text}", file=sys.stderr)


def init(
    folder: Folder,
    broker: Annotated[str, typer.Option(metavar="URL", help="mqtt://HOST:PORT or mqtts://...")],
    job: Annotated[Path | None, typer.Option(help="The job file.")] = None,
    root: Annotated[
        str | None,
        typer.Option(
            metavar="TOKEN",
            help="In place of --job: be a region of the gateway that gave this token. "
            "Or its file; - reads standard input.",
        ),
    ] = None,
    sample: Sample = None,
    validate: Validate = None,
    overrides: Overrides = None,
    mosquitto: Annotated[
        bool, typer.Option("--mosquitto", help="Also configure a Mosquitto with TLS for the fleet.")
    ] = False,
    certificate_days: Annotated[
        float, typer.Option(min=1e-5, max=9000, help="Life of a device's certificate.")
    ] = 90,
    ca: Annotated[
        Path | None, typer.Option(help="PEM file of the authority behind your own broker.")
    ] = None,
    cert: ClientCertificate = None,
    key: ClientKey = None,
    post_quantum: Annotated[
        bool, typer.Option("--post-quantum", help="Seal with ML-KEM-768 as well as X25519.")
    ] = False,
    simulated: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Make a new fleet for a job, or a region under a root."""
    from edgefl.console import given_invitation
    from edgefl.job.file import load_job
    from edgefl.privacy.fleet_budget import small_fleet_warning
    from edgefl.transport.address import check_client_files, parse_address, read_authority
    from edgefl_gateway.creation import new_fleet, new_fleet_name
    from edgefl_gateway.jobs import JobSource, assign, build_job
    from edgefl_gateway.mosquitto import CONFIGURATION, FOLDER, private_broker
    from edgefl_gateway.records import BrokerRecord
    from edgefl_gateway.region.adoption import own_settings
    from edgefl_gateway.region.joining import join_root
    from edgefl_gateway.store import GatewayStore

    if root is None:
        if job is None:
            raise EdgeflError("Give --job JOB, or --root TOKEN for a regional gateway.")
        source = JobSource(load_job(job, overrides or ()), sample, validate, simulated)
    elif job or sample or validate:
        raise EdgeflError("--job, --sample and --validate are the root's. Leave them out here.")
    else:
        invitation = given_invitation(root)
        settings = own_settings(overrides or ())
    fleet = new_fleet_name()
    if (ca or cert) and (mosquitto or not parse_address(broker).tls):
        raise EdgeflError("--ca and --cert are for your own broker, at an mqtts:// address.")
    parse_address(broker)
    if mosquitto:
        way = private_broker(fleet, broker, certificate_days)
    else:
        way = BrokerRecord(broker, read_authority(ca) if ca else "", *check_client_files(cert, key))
    with new_fleet(folder, fleet, way, post_quantum=post_quantum) as store:
        if root is None:
            assign(store, build_job(store, 1, source))
        else:
            join_root(store, invitation, settings)
    package = (store := GatewayStore(folder)).package()
    size = f"{package.trainable_parameters:,} trainable parameters"
    print(f"Made {fleet} in {folder}: {package.spec.task}, {size}.")
    _warn(small_fleet_warning(store.assignment().job, package.shapes))
    if mosquitto:
        print(
            f"Start its broker: mosquitto -d -c {shlex.quote(str(folder / FOLDER / CONFIGURATION))}"
        )


def new_job(
    folder: Folder,
    job: JobFile,
    sample: Sample = None,
    validate: Validate = None,
    overrides: Overrides = None,
) -> None:
    """Give the fleet another job. Export the present model first: the gateway drops it."""
    from edgefl.job.file import load_job
    from edgefl.privacy.fleet_budget import small_fleet_warning
    from edgefl_gateway.jobs import JobSource, replace_job

    store, new = _leading(folder), load_job(job, overrides or ())
    old = store.assignment().job
    number = replace_job(store, JobSource(new, sample, validate))
    print(f"Job {number} is set. Devices serve their present model until its first release.")
    _warn(small_fleet_warning(new, store.package().shapes))
    if old.privacy.epsilon is not None:
        _warn("What this job reveals of the same data adds to what the last one did.")


def pause(folder: Folder) -> None:
    """Open no more rounds until `resume`. Devices keep serving."""
    from edgefl_gateway.jobs import set_paused
    from edgefl_gateway.store import GatewayStore

    set_paused(GatewayStore(folder), True)
    print("Paused.")


def resume(folder: Folder) -> None:
    """Go on after `pause`."""
    from edgefl_gateway.jobs import set_paused
    from edgefl_gateway.store import GatewayStore

    set_paused(GatewayStore(folder), False)
    print("Resumed.")


def extend(
    folder: Folder,
    rounds: Annotated[int, typer.Argument(metavar="ROUNDS", min=1, max=10**6, help="How many.")],
) -> None:
    """Add rounds to the job, finished or not."""
    from edgefl_gateway import jobs
    from edgefl_gateway.privacy import more_rounds_warning

    store = _leading(folder)
    print(f"The job now has {jobs.extend(store, rounds)} rounds.")
    _warn(more_rounds_warning(store.assignment().job))


def rollback(
    folder: Folder,
    retrain: Annotated[
        bool, typer.Option("--retrain", help="Also go on training from those weights.")
    ] = False,
) -> None:
    """Serve the release before the present one."""
    from edgefl.storage.lock import interrupting
    from edgefl_gateway.privacy import more_rounds_warning
    from edgefl_gateway.releases import roll_back

    store = _leading(folder)
    with interrupting(folder):
        release = roll_back(store, retrain=retrain)
    print(f"Release {release.number} puts back the model of round {release.version.round}.")
    if retrain:
        _warn(more_rounds_warning(store.assignment().job))
