"""One reading of the status a second, however many are watching."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from edgefl_models.errors import EdgeflError

FRESH_S = 1.0
LONGEST_WAIT_S = 5.0

log = logging.getLogger(__name__)


class StatusCache:
    """The gateway's latest status, or its failure, shared by the threads that answer requests."""

    def __init__(self, read_status: Callable[[], dict[str, Any]]) -> None:
        self._read_status = read_status
        self._lock = threading.Lock()
        self._status: dict[str, Any] = {}
        self._failure: str | None = None
        self._stale_at = time.monotonic()

    def get(self) -> dict[str, Any]:
        if not self._lock.acquire(timeout=LONGEST_WAIT_S):
            raise EdgeflError("Reading the status takes too long. Check the gateway's disk.")
        try:
            if time.monotonic() >= self._stale_at:
                self._refresh()
            if self._failure is not None:
                raise EdgeflError(self._failure)
            return self._status
        finally:
            self._lock.release()

    def _refresh(self) -> None:
        try:
            self._status, self._failure = self._read_status(), None
        except EdgeflError as error:
            self._failure = str(error)
        except Exception:  # The health check must answer whatever has gone wrong.
            if self._failure is None:
                log.exception("The dashboard cannot read the status")
            self._failure = "The status cannot be read. See the gateway's log."
        self._stale_at = time.monotonic() + FRESH_S
