"""Results go to standard output; progress and logs go to standard error."""

import logging
from collections.abc import Iterable, Mapping
from typing import Annotated

import msgspec
import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
UntilDone = Annotated[
    bool, typer.Option("--until-done", help="Exit once the job's last release is settled.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change one job key, as in train.steps=8."),
]


def log_to_stderr(pattern: str = "%(asctime)s %(message)s") -> None:
    logging.basicConfig(format=pattern, datefmt="%Y-%m-%d %H:%M:%S")
    for package in ("edgefl", "edgefl_models", "edgefl_gateway", "edgefl_device"):
        logging.getLogger(package).setLevel(logging.INFO)


def print_json(value: object) -> None:
    print(msgspec.json.encode(value).decode(), flush=True)


def one_line(text: str) -> str:
    """Others' text, unable to start a new line or to steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def print_predictions(predictions: Iterable[Mapping[str, object]], as_json: bool) -> None:
    for answer in predictions:
        if as_json:
            print_json(answer)
        else:
            print(one_line(str(answer["prediction"])))
