"""`edgefl gateway`. Each command imports what it needs, so that `--help` and `status` are quick."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from edgefl.commands.console import AsJson, Overrides, UntilDone, log_to_stderr, print_json

app = typer.Typer(help="Run the gateway, which combines the devices' updates.")

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The gateway's folder.")]


@app.command()
def init(
    folder: Folder,
    job: Annotated[Path, typer.Option(help="The job file.")],
    broker: Annotated[str, typer.Option(metavar="URL", help="mqtt://HOST:PORT or mqtts://...")],
    sample: Annotated[
        Path | None, typer.Option(help="Your own data, for labels, vocabulary and scaling.")
    ] = None,
    validate: Annotated[Path | None, typer.Option(help="Data to score the model on.")] = None,
    overrides: Overrides = None,
    ca: Annotated[
        Path | None, typer.Option(help="PEM file of the authority behind the broker's certificate.")
    ] = None,
    simulated: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Make a new fleet for a job."""
    from edgefl.job_file import load_job
    from edgefl.transport.address import read_authority
    from edgefl_gateway.founding import found_fleet

    kit = found_fleet(
        folder,
        load_job(job, overrides or ()),
        broker,
        authority=read_authority(ca) if ca else "",
        sample=sample,
        validation=validate,
        simulated=simulated,
    )
    print(
        f"Made a gateway in {folder}: {kit.blueprint.task}, "
        f"{kit.trainable_parameters:,} trainable parameters. Next: edgefl gateway invite"
    )


@app.command()
def invite(
    folder: Folder,
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="A name for each device.")],
    broker: Annotated[
        str | None, typer.Option(metavar="URL", help="The broker as this device reaches it.")
    ] = None,
) -> None:
    """Print a single-use token for each device."""
    from edgefl_gateway import invitations
    from edgefl_gateway.store import Store

    print(*invitations.invite(Store(folder), names, broker), sep="\n")


@app.command()
def run(
    folder: Folder,
    until_done: UntilDone = False,
    events: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Run the job's rounds, from where they stopped."""
    from edgefl.transport.events import stop_on_signals

    stop = stop_on_signals()
    from edgefl.storage.lock import locked
    from edgefl_gateway.service import Service
    from edgefl_gateway.store import Store

    log_to_stderr()
    store = Store(folder)
    with locked(folder), closing(store.database):
        service = Service(store, announce=print_json if events else lambda record: None)
        service.run(stop, until_done)
    done, release = service.rules.version.round, service.rules.release
    if release and release.final and not events:
        print(f"Done: round {done} is committed, and release {release.number} is in place.")
    elif not events:
        print(f"Stopped after round {done}.")


@app.command()
def status(folder: Folder, as_json: AsJson = False) -> None:
    """Show the round, the release and the devices."""
    from edgefl_gateway.status import read_status, status_lines
    from edgefl_gateway.store import Store

    found = read_status(Store(folder))
    if as_json:
        print_json(found)
    else:
        print(*status_lines(found), sep="\n")


@app.command()
def export(
    folder: Folder,
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="The folder to write.")],
    adapters: Annotated[
        bool, typer.Option("--adapters", help="Write the adapters in PEFT's format instead.")
    ] = False,
) -> None:
    """Write the newest release as a bundle; before the first release, the last round."""
    from edgefl_gateway.exporting import export_model
    from edgefl_gateway.store import Store

    number = export_model(Store(folder), bundle, adapters)
    print(f"Wrote the model of round {number} to {bundle}")
