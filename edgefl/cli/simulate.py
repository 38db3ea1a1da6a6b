"""`edgefl simulate`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from edgefl.console import Overrides


def simulate(
    job: Annotated[
        Path | None, typer.Argument(metavar="[JOB]", help="A job file. Without one, the demo.")
    ] = None,
    train: Annotated[Path | None, typer.Option(help="Data to share among the devices.")] = None,
    test: Annotated[Path | None, typer.Option(help="Data to score the model on.")] = None,
    overrides: Overrides = None,
    broker: Annotated[
        str, typer.Option(metavar="embedded|mosquitto|nats|URL", help="Start one, or use yours.")
    ] = "embedded",
    out: Annotated[Path, typer.Option(help="Where the model and the report go.")] = Path(
        "edgefl-out"
    ),
) -> None:
    """Run a whole fleet on this machine."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    from edgefl.simulation.progress import Progress, summary
    from edgefl.simulation.simulator import run_simulation, simulation_job

    settings = simulation_job(job, train, test, overrides or ())
    report = run_simulation(settings, broker, out, Progress(settings.rounds))
    print(summary(report, out))
