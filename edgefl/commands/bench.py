"""`edgefl bench`."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from edgefl.commands.console import AsJson, print_json
from edgefl.harness.benchmarks import BENCHMARKS, run_benchmark


def bench(
    name: Annotated[str, typer.Argument(metavar="NAME", help=f"One of: {', '.join(BENCHMARKS)}.")],
    data_dir: Annotated[
        Path | None, typer.Option(help="The folder that holds the public datasets.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure edgefl on this machine."""
    result = run_benchmark(name, data_dir)
    if as_json:
        print_json(result)
    else:
        print(msgspec.json.format(msgspec.json.encode(result)).decode())
