"""What the harness tells a worker process about the devices that it is to host."""

from typing import ClassVar

from msgspec import Struct


class Guest(Struct, frozen=True):
    # What a finished device leaves in its folder for the harness.
    HASH_FILE: ClassVar[str] = "final.sha256"
    MODEL_FILE: ClassVar[str] = "final.safetensors"

    name: str
    folder: str
    token: str
    data: str
    min_training_s: float
    leaves_model: bool
    fault: str | None = None  # a key of [simulate.bad]


class Hosting(Struct, frozen=True):
    guests: list[Guest]
    threads: int
    code: str | None
