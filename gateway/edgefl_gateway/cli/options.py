"""Arguments that several of the gateway's commands take."""

from pathlib import Path
from typing import Annotated

import typer

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The gateway's folder.")]
JobFile = Annotated[Path, typer.Option("--job", help="The job file.")]
Sample = Annotated[
    Path | None, typer.Option(help="Your own data, for labels, vocabulary and scaling.")
]
Validate = Annotated[
    Path | None, typer.Option(help="Data on which a model must do well to be released.")
]
