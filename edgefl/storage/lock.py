"""One running program to a folder. The system frees the lock however the program ends."""

import errno
import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from edgefl_models.errors import EdgeflError


def _try_lock(file: IO[str], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _naming(folder: Path) -> Iterator[None]:
    """A failed write or sync names no file, so its error would not say which disk it was."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS):
            error.filename = error.filename or str(folder)
        raise


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    with (folder / "lock").open("a") as file:
        # `is_running` holds the lock for a moment.
        for _ in range(10):
            if _try_lock(file, fcntl.LOCK_EX):
                with _naming(folder):
                    yield
                return
            time.sleep(0.05)
    raise EdgeflError(f"{folder}: another edgefl process is using this folder. Stop it first.")


def is_running(folder: Path) -> bool:
    if not (folder / "lock").exists():
        return False
    with (folder / "lock").open() as file:
        return not _try_lock(file, fcntl.LOCK_SH)
