"""`edgefl gateway run`."""

from pathlib import Path
from typing import Annotated

import typer

from edgefl.console import LogJson, UntilDone, log_to_stderr, print_json, stop_on_signals
from edgefl_gateway.api import Gateway

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The gateway's folder.")]


def run(
    folder: Folder,
    until_done: UntilDone = False,
    http: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve the dashboard and metrics.")
    ] = None,
    log_json: LogJson = False,
    events: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Run the job's rounds, from where they stopped."""
    stop, on_record = stop_on_signals(), print_json if events else lambda record: None
    log_to_stderr(as_json=log_json)
    found = Gateway(folder).run(until_done=until_done, http=http, stop=stop, on_record=on_record)
    if not events:
        print(found["outcome"])
