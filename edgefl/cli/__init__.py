"""The `edgefl` command. It finds `gateway` and `device` through entry points."""

import errno
import os
import sys
import threading
from importlib.metadata import entry_points, version
from pathlib import Path
from typing import Annotated

import typer

from edgefl.bench import SUITE
from edgefl.cli import audit, bench, broker, simulate
from edgefl.console import AsJson, TorchThread, print_predictions
from edgefl_models.errors import EdgeflError

app = typer.Typer(
    help="Train one model across many small devices, while their data stays on them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"edgefl {version('edgefl')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


app.command()(simulate.simulate)


@app.command()
def predict(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="A model's folder.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The rows to answer.")],
    as_json: AsJson = False,
) -> None:
    """Answer each row of a file with ONNX Runtime."""
    from edgefl_models.serving import Predictor

    print_predictions(Predictor(bundle).predict_file(file), as_json)


app.command()(audit.audit)
app.command()(bench.command_for(SUITE))
app.add_typer(broker.app, name="broker")
for _program in entry_points(group="edgefl.programs"):
    app.add_typer(_program.load(), name=_program.name, no_args_is_help=True)


def explain(error: OSError) -> str:
    place = f"{error.filename}: " if error.filename else ""
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    advice = " Free some space and start again; what was committed is safe." if full else ""
    return f"{place}{error.strerror or error}.{advice}"


def main() -> None:
    run(app, "edgefl")


def run(commands: typer.Typer, name: str) -> None:
    """Exits, with an error's message in place of its traceback."""
    # The work is elementwise, and idle BLAS threads cost memory on a small board.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    status = 1
    try:
        commands(prog_name=name)
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else 0
    except (EdgeflError, OSError) as error:
        print(f"Error: {explain(error) if isinstance(error, OSError) else error}", file=sys.stderr)
    except ModuleNotFoundError as error:
        print(
            f"Error: {error}. This install only serves; `pip install .` adds the rest.",
            file=sys.stderr,
        )
    if any(isinstance(thread, TorchThread) for thread in threading.enumerate()):
        # All state is on disk.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)
