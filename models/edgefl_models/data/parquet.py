"""Parquet files, read through pyarrow into the same cells as a CSV file gives."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from edgefl_models.data.lines import BLOCK_CHARACTERS, DataFile, RowBlock, shown
from edgefl_models.data.lists import list_cell
from edgefl_models.errors import EdgeflError

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class DamagedParquet(EdgeflError):
    """The error that a file is no whole Parquet file, as while it is being written."""


def require_pyarrow(path: Path) -> None:
    if find_spec("pyarrow") is None:
        raise EdgeflError(
            f"{path} is a Parquet file, and reading those needs pyarrow. "
            "Install it with: pip install 'edgefl[parquet]'"
        )


class Parquet:
    """A reader of one Parquet file. A struct's fields are columns, named as in `meter.temp`."""

    delimiter = ""

    def __init__(self, file: DataFile) -> None:
        import pyarrow as pa
        from pyarrow.parquet import read_schema

        self._path = file.path
        with self._reading():
            fields = _flattened(read_schema(file.path).empty_table()).schema
        self.lists = {field.name for field in fields if pa.types.is_nested(field.type)}
        self.keeps_lists: Collection[str] = ()  # the columns whose lists are read, as their text
        self.names = [
            field.name
            for field in fields
            if not (_PANDAS_INDEX.fullmatch(field.name) and pa.types.is_integer(field.type))
        ]
        # A partitioned data set has some columns only in its folders' names, as in site=north.
        folders = takewhile(lambda folder: "=" in folder.name, file.path.absolute().parents)
        pairs = (map(unquote, folder.name.split("=", 1)) for folder in folders)
        self._constants = {
            name: "" if value == _NO_PARTITION else value
            for name, value in pairs
            if name not in self.names
        }
        self.names += self._constants

    def batches(self, columns: Sequence[int]) -> Iterator[RowBlock]:
        import pyarrow as pa
        from pyarrow.parquet import ParquetFile

        names, first = [self.names[column] for column in columns], 1
        stored = [name for name in dict.fromkeys(names) if name not in self._constants]
        size = BLOCK_CHARACTERS // (len(names) + 1) + 1
        with self._reading(), ParquetFile(self._path) as file:
            for batch in file.iter_batches(size, columns=stored, use_threads=False):
                table, rows = _flattened(pa.Table.from_batches([batch])), batch.num_rows
                cells = {name: self._cells(name, table[name]) for name in stored}
                cells |= {name: [value] * rows for name, value in self._constants.items()}
                if rows:
                    yield RowBlock(range(first, first := first + rows), [cells[n] for n in names])

    def _cells(self, name: str, column: Any) -> list[str]:
        import pyarrow as pa

        kind = column.type
        if name in self.lists and name in self.keeps_lists:
            return ["" if items is None else list_cell(items) for items in column.to_pylist()]
        try:
            if pa.types.is_timestamp(kind):  # in UTC, which needs no table of zones
                column = column.cast(pa.timestamp(kind.unit))
            if pa.types.is_floating(kind):  # NaN is an empty cell, also among labels
                column = pa.array(column.to_numpy(), from_pandas=True)
            cells: list[str] = column.cast(pa.string()).fill_null("").to_pylist()
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise EdgeflError(
                f"{self._path}: column {shown(name)} has the type {kind}. "
                "Name columns that hold one number, time or text a row."
            ) from None
        return cells

    @contextmanager
    def _reading(self) -> Iterator[None]:
        import pyarrow as pa

        try:
            yield
        except (pa.ArrowException, OSError, UnicodeDecodeError, KeyError) as error:
            raise DamagedParquet(
                f"{self._path} cannot be read as Parquet ({str(error).strip():.200}). "
                "Copy it again, or remove it."
            ) from None


def _flattened(table: Any) -> Any:
    while (flatter := table.flatten()).column_names != table.column_names:
        table = flatter
    return table
