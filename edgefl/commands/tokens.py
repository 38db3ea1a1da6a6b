"""A token as it is given on the command line."""

import os
import sys
from pathlib import Path

from edgefl.wire.invitation import MOST_TOKEN_BYTES, Invitation, read_token


def given_invitation(argument: str) -> Invitation:
    """The argument is the token, its file, or - for standard input."""
    if argument == "-":
        content = sys.stdin.buffer.read(MOST_TOKEN_BYTES)
    elif os.path.isfile(argument):  # noqa: PTH113  Path.is_file raises on a name as long as a token
        with Path(argument).open("rb") as file:
            content = file.read(MOST_TOKEN_BYTES)
    else:
        return read_token(argument)
    return read_token(content.decode("utf-8-sig", errors="replace"))
