"""What a gateway is told of a problem. An error's own text may hold a cell, a label or a path."""

from typing import SupportsIndex

import msgspec

from edgefl_models.errors import EdgeflError

ASK_THE_DEVICE = "`edgefl device status` on the device says why"


class Public(str):
    """A text made only of the program's words, the job's and the owner's limits.

    It is the only kind that a session sends as a problem. Any change to it but a cut gives a plain
    text again.
    """

    def __getitem__(self, part: SupportsIndex | slice) -> "Public":
        return Public(super().__getitem__(part))


def disclosed(problem: str) -> str:
    if problem and not isinstance(problem, Public):
        return f"it has a problem; {ASK_THE_DEVICE}"
    return str(problem)


def why_unable(lack: BaseException) -> Public:
    """Of a job that a party cannot take. A plugin that fails to load may name one of its files."""
    first = lack
    while first.__cause__:
        first = first.__cause__
    if isinstance(first, EdgeflError | msgspec.DecodeError):
        return Public(str(lack).rstrip("."))
    return Public("a plugin that the job needs fails to load here. Its own log says why")
