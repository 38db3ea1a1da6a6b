"""Commands that run the gateway and read its results."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from edgefl.console import AsJson, LogJson, UntilDone, log_to_stderr, print_json
from edgefl_gateway.cli.options import Folder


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
    from edgefl.transport.events import stop_on_signals

    stop = stop_on_signals()
    from edgefl_gateway.service import run_gateway
    from edgefl_gateway.status import status_of
    from edgefl_gateway.store import DASHBOARD_TOKEN, GatewayStore

    log_to_stderr(as_json=log_json)
    status_of(folder)
    with ExitStack() as stack:
        if http:
            from edgefl_gateway.dashboard import serve_dashboard

            token = GatewayStore(folder).dashboard_token()
            url = stack.enter_context(serve_dashboard(http, lambda: status_of(folder), token))
            logging.getLogger(__name__).info(
                "the dashboard is at %s; its token is in %s", url, folder / DASHBOARD_TOKEN
            )
        run_gateway(folder, stop, until_done, print_json if events else lambda record: None)
    if events:
        return
    found = status_of(folder)
    settled = f"release {found['release']} is in place"
    if found["refusal"]:
        settled = f"its release was refused: {found['refusal']}"
    if found["done"]:
        print(f"Done: round {found['round']} is committed, and {settled}.")
    else:
        print(f"Stopped after round {found['round']}.")


def status(folder: Folder, as_json: AsJson = False) -> None:
    """Show the round, the releases and the devices."""
    from edgefl_gateway.status import status_of
    from edgefl_gateway.status_text import status_lines

    if as_json:
        print_json(status_of(folder))
    else:
        print(*status_lines(status_of(folder)), sep="\n")


def export(
    folder: Folder,
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="The folder to write.")],
    last_round: Annotated[
        bool, typer.Option("--last-round", help="The last round's model, released or not.")
    ] = False,
    adapters: Annotated[
        bool, typer.Option("--adapters", help="Write the adapters in PEFT's format instead.")
    ] = False,
    parts: Annotated[
        bool, typer.Option("--parts", help="Write a split model as device/ and gateway/.")
    ] = False,
) -> None:
    """Write the present release as a bundle; before the first release, the last round."""
    from edgefl_gateway.exporting import export_model
    from edgefl_gateway.store import GatewayStore

    number = export_model(
        GatewayStore(folder), bundle, adapters=adapters, parts=parts, last_round=last_round
    )
    print(f"Wrote the model of round {number} to {bundle}")
