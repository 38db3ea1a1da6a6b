"""Decisions that change a round's bits, so a device makes each once and remembers it."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

import msgspec

from edgefl_models.errors import EdgeflError
from edgefl_models.files import write_file

Value = TypeVar("Value", int, str)


class _Stored(msgspec.Struct):
    format: int
    choices: dict[str, int | str]


class Choices:
    """A store of decisions, each made once. Without a path, it lasts as long as the process."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._made: dict[str, int | str] = {}
        if path is not None and path.exists():
            try:
                self._made = msgspec.json.decode(path.read_bytes(), type=_Stored).choices
            except msgspec.DecodeError as error:
                raise EdgeflError(f"{path} is damaged ({error}). Delete it.") from error

    def remember(self, key: str, choose: Callable[[], Value]) -> Value:
        if key not in self._made:
            self._made[key] = choose()
            if self._path is not None:
                write_file(self._path, msgspec.json.encode(_Stored(1, self._made)))
        return cast(Value, self._made[key])
