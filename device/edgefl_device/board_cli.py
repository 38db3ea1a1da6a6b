"""`edgefl device serve` and `edgefl device doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from edgefl.console import AsJson, LogJson, log_to_stderr, one_line, print_json

app = typer.Typer()

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The device's folder.")]


@app.command()
def serve(
    folder: Folder,
    http: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to listen.")
    ] = "127.0.0.1:8570",
    follow: Annotated[
        bool, typer.Option("--follow", help="Fetch releases too, in place of `device run`.")
    ] = False,
    rows: Annotated[
        Path | None, typer.Option(help="The folder for posted rows; DIR/rows by default.")
    ] = None,
    rows_mb: Annotated[
        float, typer.Option(min=0.001, max=10**6, help="Drop the oldest rows beyond this size.")
    ] = 64,
    threads: Annotated[int, typer.Option(min=1, max=256, help="Threads for a prediction.")] = 1,
    token_file: Annotated[
        Path | None, typer.Option(help="Enrol with this token first, unless already enrolled.")
    ] = None,
    log_json: LogJson = False,
) -> None:
    """Answer predictions over local HTTP, and collect labelled rows to train on."""
    from edgefl.transport.events import stop_on_signals

    stop = stop_on_signals()
    from edgefl.http_server import parse_listen
    from edgefl_device.enrolment import prepare_from_file
    from edgefl_device.serving import program
    from edgefl_device.serving.row_folder import ROWS

    log_to_stderr(as_json=log_json)
    options = program.ServingOptions(
        parse_listen(http), rows or folder / ROWS, round(rows_mb * 1e6), threads, follow
    )
    if token_file:
        prepare_from_file(folder, token_file)
    program.serve(folder, options, stop)


@app.command()
def doctor(
    folder: Folder,
    data: Annotated[
        Path | None, typer.Option(help="The file or folder that this device trains on.")
    ] = None,
    code: Annotated[Path | None, typer.Option(help="The job's own model, if it has one.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check that this board can train and serve, and name the fix for each failure."""
    from edgefl_device.doctor.checks import run_checks

    findings = []
    for finding in run_checks(folder, data, code):
        findings.append(finding)
        if not as_json:
            print(f"{finding.state:<7}  {finding.name:<10}  {one_line(finding.detail)}", flush=True)
            if finding.fix:
                print(f"{'':<19}  Fix: {one_line(finding.fix)}", flush=True)
    healthy = all(finding.state != "failed" for finding in findings)
    if as_json:
        print_json({"ok": healthy, "checks": findings})
    raise typer.Exit(0 if healthy else 1)
