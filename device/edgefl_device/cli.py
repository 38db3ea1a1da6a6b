"""`edgefl device`. Each command imports what it needs, so that `--help` and `status` are quick."""

import os
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from edgefl.console import (
    AsJson,
    ClientCertificate,
    ClientKey,
    LogJson,
    UntilDone,
    log_to_stderr,
    print_json,
    print_predictions,
)
from edgefl_device import board_cli, parcel_cli
from edgefl_models.errors import EdgeflError

app = typer.Typer(help="Run a device, which trains on its own data and serves the result.")

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The device's folder.")]


def _amount(help: str, min: float, max: float | None = None) -> object:
    return typer.Option(help=help, min=min, max=max, rich_help_panel="Limits")


@app.command("enroll", hidden=True)
@app.command()
def enrol(
    folder: Folder,
    token: Annotated[
        str,
        typer.Argument(metavar="TOKEN", help="A token or its file; - reads standard input."),
    ],
    cert: ClientCertificate = None,
    key: ClientKey = None,
) -> None:
    """Make this device's keys and join a fleet."""
    from edgefl.console import given_invitation
    from edgefl.transport.address import check_client_files
    from edgefl_device import enrolment

    invitation = given_invitation(token)
    if enrolment.enrol(folder, invitation, check_client_files(cert, key)):
        print(f"Enrolled {invitation.device} in {invitation.fleet}.")
    else:
        print(
            f"Saved the keys of {invitation.device}. The gateway did not answer, so "
            "`edgefl device run` will finish enrolling once it does."
        )


@app.command()
def run(
    folder: Folder,
    data: Annotated[
        Path | None, typer.Option(help="A file or folder to train on. Without it, only serve.")
    ] = None,
    until_done: UntilDone = False,
    validate: Annotated[
        Path | None, typer.Option(help="Held-out rows, on which a release on trial must do well.")
    ] = None,
    token_file: Annotated[
        Path | None, typer.Option(help="Enrol with this token first, unless already enrolled.")
    ] = None,
    log_json: LogJson = False,
    code: Annotated[Path | None, typer.Option(help="The job's own model, if it has one.")] = None,
    share_experts: Annotated[
        bool,
        typer.Option(
            "--share-experts", help="With pooled experts, let peers copy those hosted here."
        ),
    ] = False,
    threads: Annotated[
        int | None, _amount("Threads for training; all cores by default.", min=1)
    ] = None,
    memory_limit_mb: Annotated[int | None, _amount("Train within this much memory.", min=1)] = None,
    send_mb_per_day: Annotated[float | None, _amount("Send at most this much.", min=0.001)] = None,
    write_mb_per_day: Annotated[
        float | None, _amount("Write at most this much.", min=0.001)
    ] = None,
    pause_above_c: Annotated[float | None, _amount("Pause above this temperature.", min=1)] = None,
    pause_above_load: Annotated[
        float | None, _amount("Pause while others use this share of the CPU.", min=0.01, max=1)
    ] = None,
    max_epsilon: Annotated[
        float | None,
        _amount("Ceiling on what all jobs learn of a record. Remembered; inf lifts it.", min=0),
    ] = None,
    max_delta: Annotated[
        float | None, _amount("The ceiling's delta; 1e-5 by default.", min=0, max=1)
    ] = None,
) -> None:
    """Take part in the job's rounds, and keep the newest release ready to serve."""
    from edgefl.transport.events import stop_on_signals

    stop = stop_on_signals()
    from edgefl.roles.device import OwnerChoices
    from edgefl.storage.lock import locked
    from edgefl.training.local import TrainingOptions
    from edgefl_device.accounts import set_ceiling
    from edgefl_device.agent import Agent
    from edgefl_device.allowance import Limits
    from edgefl_device.enrolment import prepare_from_file
    from edgefl_device.learner import DataSource
    from edgefl_device.member import Duties
    from edgefl_device.serving.row_folder import ROWS, prepare_row_folder
    from edgefl_device.status import parting_words
    from edgefl_device.store import DeviceStore
    from edgefl_device.training_thread import TrainingThread

    log_to_stderr(as_json=log_json)
    if token_file:
        prepare_from_file(folder, token_file)
    store = DeviceStore(folder)
    if data and data.resolve() == (folder / ROWS).resolve():
        prepare_row_folder(data)
    for path in filter(None, (data, validate, code)):
        if not path.exists():
            raise EdgeflError(f"{path}: no such file or folder.")
    sent, written = (round(mb * 1e6) if mb else None for mb in (send_mb_per_day, write_mb_per_day))
    limits = Limits(sent, written, pause_above_c, pause_above_load)
    options = TrainingOptions(threads or os.cpu_count() or 1, memory_limit_mb, code)
    source = DataSource(data, TrainingThread(options)) if data else None
    with locked(folder), closing(store.database):
        set_ceiling(store.database, max_epsilon, max_delta)
        duties = Duties(source, validate, limits, owner=OwnerChoices(shares_weights=share_experts))
        Agent(store, duties).run(stop, until_done)
        print(parting_words(store))


@app.command()
def status(folder: Folder, as_json: AsJson = False) -> None:
    """Show the round, the release, and what is wrong, if anything."""
    from edgefl_device.status import read_status, status_lines
    from edgefl_device.store import DeviceStore

    found = read_status(DeviceStore(folder))
    if as_json:
        print_json(found)
    else:
        print(*status_lines(found), sep="\n")


@app.command()
def predict(
    folder: Folder,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The rows to answer.")],
    as_json: AsJson = False,
) -> None:
    """Answer each row of a file with the release that this device serves."""
    from edgefl_device.releases import open_release
    from edgefl_device.store import DeviceStore

    store = DeviceStore(folder)
    if (standing := store.standing()).release.refusal and not standing.served:
        raise EdgeflError(f"{folder} has no release: {standing.release.refusal}.")
    if not (served := standing.served):
        raise EdgeflError(
            f"{folder} has no release yet. Keep `edgefl device run` going until it has."
        )
    print_predictions(open_release(store.path_of(served)).predict_file(file), as_json)


@app.command()
def collect(
    folder: Folder,
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="The folder to write.")],
    without: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Route around this host's experts.")
    ] = None,
) -> None:
    """Export this device's whole model, after a job of pooled experts."""
    from edgefl.transport.events import stop_on_signals

    stop = stop_on_signals()
    from edgefl_device import collecting
    from edgefl_device.store import DeviceStore

    log_to_stderr()
    store = DeviceStore(folder)
    with closing(store.database):
        served = collecting.collect(store, bundle, without or (), stop)
    print(f"Wrote this device's model of round {served.version.round} to {bundle}.")


@app.command(hidden=True)
def host(hosting_file: Path) -> None:
    """Run several devices in one process, for `simulate`."""
    from edgefl.transport.events import stop_on_signals

    stop = stop_on_signals()
    import msgspec

    from edgefl.hosting import Hosting
    from edgefl.training.local import TrainingOptions
    from edgefl_device.host import host as run_guests
    from edgefl_device.training_thread import TrainingThread

    log_to_stderr("%(asctime)s %(threadName)s: %(message)s")
    hosting = msgspec.json.decode(hosting_file.read_bytes(), type=Hosting)
    code = Path(hosting.code) if hosting.code else None
    run_guests(hosting, TrainingThread(TrainingOptions(hosting.threads, code=code)), stop)


app.add_typer(board_cli.app)
app.add_typer(parcel_cli.app)
