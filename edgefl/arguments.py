"""What the Python API takes from its callers, and how it refuses what it cannot use."""

import errno
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from edgefl_models.errors import EdgeflError


class DataFrame(Protocol):
    """A data frame of pandas or Polars. Only its columns are read, not its index."""

    @property
    def columns(self) -> Any: ...


StrPath = str | os.PathLike[str]
Data = StrPath | Iterable[Mapping[str, Any]] | DataFrame
JobLike = StrPath | Mapping[str, Any]
Settings = Mapping[str, Any] | Sequence[str]


class Range(NamedTuple):
    """The numbers that an option takes, in Python and on the command line alike."""

    min: float
    max: float | None = None
    whole: bool = False

    def check(self, name: str, value: float) -> None:
        top = math.inf if self.max is None else self.max
        kind = int if self.whole else int | float
        if isinstance(value, bool) or not (isinstance(value, kind) and self.min <= value <= top):
            span = f"from {self.min:g} " + ("up" if self.max is None else f"to {self.max:,}")
            what = "a whole number" if self.whole else "a number"
            raise EdgeflError(f"{name} is {value!r:.40}. Give {what} {span}.")


def check_ranges(ranges: Mapping[str, Range], **values: float | None) -> None:
    """None stands for an option that was left out."""
    for name, value in values.items():
        if value is not None:
            ranges[name].check(name, value)


def as_path(path: StrPath) -> Path:
    if isinstance(path, str):  # no shell has seen it
        return Path(os.path.expanduser(path))  # noqa: PTH111  Path.expanduser raises on "~old.csv"
    if not isinstance(path, os.PathLike):
        raise EdgeflError(f"{path!r:.60} is not a path. Give a str or a Path.")
    return Path(path)


def optional_path(path: StrPath | None) -> Path | None:
    return None if path is None else as_path(path)


def as_job_source(job: JobLike) -> Path | Mapping[str, Any]:
    return job if isinstance(job, Mapping) else as_path(job)


def as_list(given: Any) -> list[Any]:
    """One item, several or None. A text is one item."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return list(given) if several else [] if given is None else [given]


def as_overrides(settings: Settings | None) -> Settings:
    return settings if isinstance(settings, Mapping) else [*map(str, as_list(settings))]


def dotted(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values of nested tables, under keys such as train.steps."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def as_rows(name: str, data: Any) -> list[dict[str, Any]]:
    """A data frame's or a list's rows as JSON values. Each has every column, None where empty."""
    if hasattr(data, "to_dicts"):
        data = data.to_dicts()
    elif hasattr(data, "to_dict") and hasattr(data, "columns"):
        if len(set(data.columns)) < len(data.columns):
            raise EdgeflError(f"{name}: two columns have the same name. Rename or drop one.")
        data = data.to_dict(orient="records")
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise EdgeflError(
            f"{name} is a {type(data).__name__}. Give a path, a list of dicts or a data frame."
        )
    rows = list(data)
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise EdgeflError(f"{name}, row {number}: {row!r:.40} is not a dict. Give each as one.")
        for key, cell in row.items():
            if isinstance(cell, bytes):
                raise EdgeflError(f'{name}, row {number}: "{key}" holds bytes. Decode them.')
    columns = dict.fromkeys(key for row in rows for key in row)
    return [{str(key): _cell(row.get(key)) for key in columns} for row in rows]


def _cell(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        value = value.tolist()
    # NaN and NaT differ from themselves, and pandas.NA will not say.
    if value is None or (value != value) is not False:
        return None
    return value if isinstance(value, str | int | float | list | tuple | dict) else str(value)


def check_output(out: Path, option: str = "--out") -> None:
    """Refuses a folder that cannot be written, before any training is spent on it."""
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise EdgeflError(f"{nearest} is a file. {option} must name a folder.")
    tempfile.TemporaryFile(dir=nearest).close()


@contextmanager
def explained() -> Iterator[None]:
    """Turns an error of the operating system into one that names the file and the cause."""
    try:
        yield
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = " Free some space and start again; what was committed is safe." if full else ""
        raise EdgeflError(f"{place}{error.strerror or error}.{advice}") from error
