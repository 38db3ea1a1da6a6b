"""The public words for a device's errors. They are chosen by an error's text, never cut from it."""

import errno
import os
from collections.abc import Iterable
from pathlib import Path

from edgefl.wire.disclosure import ASK_THE_DEVICE, Public

NO_EXAMPLE = "has no usable example"
OUTPUTS_DIFFER = "its outputs here differ from the gateway's"
CANNOT_TRAIN = Public(f"it cannot train; {ASK_THE_DEVICE}")

# What an error says, and what the gateway is then told.
_OF_THE_BOARD = {
    os.strerror(errno.ENOSPC): "its disk is full",
    os.strerror(errno.EROFS): "its disk is read-only",
    OUTPUTS_DIFFER: OUTPUTS_DIFFER,
    **{
        command: f"it needs {command}"
        for command in (f"pip install 'edgefl[{extra}]'" for extra in ("audio", "image", "parquet"))
    },
}


def why_refused(number: int, refusal: str) -> Public:
    cause = next((words for sign, words in _OF_THE_BOARD.items() if sign in refusal), None)
    return Public(f"release {number} was refused: {cause or ASK_THE_DEVICE}")


def why_untrained(error: str, columns: Iterable[str], data: Path | None) -> Public:
    """`columns` are the job's."""
    known = {f'has no column "{name}"': f'its data has no column "{name}"' for name in columns}
    known |= {NO_EXAMPLE: f"its data {NO_EXAMPLE}", "Training diverged": "its training diverged"}
    known |= _OF_THE_BOARD
    if data:
        known[str(data)] = f"its data cannot be read, or does not fit the job; {ASK_THE_DEVICE}"
    return next((Public(words) for sign, words in known.items() if sign in error), CANNOT_TRAIN)
