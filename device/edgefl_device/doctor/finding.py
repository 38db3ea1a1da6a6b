"""What one check came to."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    """The result of one of the doctor's checks."""

    name: str
    state: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    fix: str = ""
