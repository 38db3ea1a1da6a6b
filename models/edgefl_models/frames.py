"""Data frames as rows, without importing their libraries."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from edgefl_models.errors import EdgeflError


class DataFrame(Protocol):
    """A data frame of pandas or Polars."""

    @property
    def columns(self) -> Any: ...


def as_rows(name: str, data: Any, time: str | None = None) -> list[dict[str, Any]]:
    """A data frame's or a list's rows as JSON values. Each has every column, None where empty.

    The column `time` may be in the index, where pandas keeps a series' times.
    """
    if hasattr(data, "to_dicts"):
        data = data.to_dicts()
    elif hasattr(data, "to_dict") and hasattr(data, "columns"):
        if len(set(data.columns)) < len(data.columns):
            raise EdgeflError(f"{name}: two columns have the same name. Rename or drop one.")
        if time and time in data.index.names and time not in data.columns:
            data = data.reset_index(time)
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
