"""`edgefl audit`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from edgefl.console import Overrides
from edgefl_models.errors import EdgeflError


def audit(
    job: Annotated[Path, typer.Argument(metavar="JOB", help="A job file that names its data.")],
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option(help="Where the findings go.")] = Path("edgefl-out"),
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
    from edgefl.audit.running import FILES, write_audit
    from edgefl.job.file import load_job

    settings = load_job(job, overrides or ())
    if not settings.data.train:
        raise EdgeflError(f"{job} names no training data. Add --set data.train=FILE.")
    summary = write_audit(settings, out, minutes, defences or [])
    print(f"{summary}\nReport: {out / FILES[1]}")
