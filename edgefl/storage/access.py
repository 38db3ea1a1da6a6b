"""The token that opens a program's HTTP server."""

import secrets
from pathlib import Path

from edgefl_models.errors import EdgeflError
from edgefl_models.files import write_file


def access_token(path: Path) -> str:
    """Made on first use. The operator may put another in the file."""
    if not path.exists():
        write_file(path, f"{secrets.token_urlsafe(24)}\n".encode())
    if not (token := path.read_text(errors="replace").strip()):
        raise EdgeflError(f"{path} is empty. Delete it to get a new token.")
    return token
