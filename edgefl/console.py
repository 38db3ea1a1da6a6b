"""Results go to standard output; progress and logs go to standard error."""

import json
import logging
import os
import sys
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from edgefl.wire.invitation import MAX_TOKEN_BYTES, Invitation, read_token

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
UntilDone = Annotated[
    bool, typer.Option("--until-done", help="Exit once the job's last release is settled.")
]
LogJson = Annotated[bool, typer.Option("--log-json", help="Log one JSON object a line.")]
ClientCertificate = Annotated[
    Path | None, typer.Option("--cert", help="PEM certificate that your own broker asks for.")
]
ClientKey = Annotated[Path | None, typer.Option("--key", help="Its key, if in another file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change one job key, as in train.steps=8."),
]


class TorchThread(threading.Thread):
    """A thread that may be inside torch, where Python's own exit would abort the process."""


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {"time": round(record.created, 3), "level": record.levelname.lower()}
        return json.dumps(fields | {"source": record.name, "message": super().format(record)})


def log_to_stderr(pattern: str = "%(asctime)s %(message)s", *, as_json: bool = False) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        _JsonLines() if as_json else logging.Formatter(pattern, "%Y-%m-%d %H:%M:%S")
    )
    logging.basicConfig(handlers=[handler])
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


def given_invitation(argument: str) -> Invitation:
    """The argument is the token, its file, or - for standard input."""
    if argument == "-":
        content = sys.stdin.buffer.read(MAX_TOKEN_BYTES)
    elif os.path.isfile(argument):  # noqa: PTH113  Path.is_file raises on a name as long as a token
        with Path(argument).open("rb") as file:
            content = file.read(MAX_TOKEN_BYTES)
    else:
        return read_token(argument)
    return read_token(content.decode("utf-8-sig", errors="replace"))
