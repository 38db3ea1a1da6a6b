"""`edgefl bench`, and the same command for another suite."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from edgefl.bench import Suite
from edgefl.console import AsJson, print_json


def command_for(suite: Suite) -> Callable[..., None]:
    names = f"One of: {', '.join(suite.benchmarks)}."

    def bench(
        name: Annotated[str, typer.Argument(metavar="NAME", help=names)],
        data_dir: Annotated[
            Path | None, typer.Option(help="The folder that holds the public datasets.")
        ] = None,
        as_json: AsJson = False,
    ) -> None:
        """Measure edgefl on this machine."""
        result = suite.run(name, data_dir)
        if as_json:
            print_json(result)
        else:
            print(msgspec.json.format(msgspec.json.encode(result)).decode())

    return bench
