"""`edgefl audit`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from edgefl.api import DEFAULT_OUT, audit_job
from edgefl.console import Overrides


def audit(
    job: Annotated[Path, typer.Argument(metavar="JOB", help="A job file that names its data.")],
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option(help="Where the findings go.")] = DEFAULT_OUT,
    minutes: Annotated[
        float | None,
        typer.Option(help="For activations: about how long to take on two cores. Default: 10."),
    ] = None,
    defences: Annotated[
        list[str] | None,
        typer.Option("--defence", metavar="NAME", help="For a split job: try only these."),
    ] = None,
) -> None:
    """Measure what a job exposes of its own data, under each defence."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that copies of rows are removed
    found = audit_job(job, settings=overrides, out=out, minutes=minutes, defences=defences or ())
    print(f"{found.summary}\nReport: {found.page}")
