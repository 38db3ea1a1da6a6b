"""Works out a slow step on a thread of its own, so that the gateway keeps answering."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from edgefl.rounds.gateway_state import WorkOut


class WorkedOut(NamedTuple):
    """The result of a WorkOut."""

    result: bytes | Exception


class Builder:
    """The thread that runs a WorkOut."""

    def __init__(self, post: Callable[[WorkedOut], None]) -> None:
        self._post = post
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, order: WorkOut) -> None:
        self._thread = threading.Thread(target=self._work, args=[order], daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Nothing is lost: the next start of the gateway works the step out again."""
        self._stop.set()
        if self._thread:
            self._thread.join()

    def _work(self, order: WorkOut) -> None:
        result: bytes | Exception
        try:
            result = order.work(self._stop.is_set)
        except Exception as error:  # the gateway's loop raises it
            result = error
        if not self._stop.is_set():
            self._post(WorkedOut(result))
