"""Why a packet was not accepted."""

from typing import Literal

Cause = Literal["misshapen", "oversized", "forged", "replayed", "stale", "unknown", "refused"]


class Dropped(Exception):
    """The error that a packet is not accepted. `reply` tells an honest sender what to do."""

    def __init__(self, cause: Cause, detail: str, reply: bytes | None = None) -> None:
        super().__init__(detail)
        self.cause = cause
        self.reply = reply
