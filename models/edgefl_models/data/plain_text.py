"""Plain text, as a table with one column."""

from collections.abc import Iterator, Sequence

from edgefl_models.data.lines import BadRow, Batch, DataFile, check_intact


class PlainText:
    delimiter = ""

    def __init__(self, file: DataFile) -> None:
        self.names = ["text"]
        self._file = file

    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        for first, block in self._file.blocks():
            rows = {}
            for number, line in enumerate(block.split("\n"), first):
                try:
                    check_intact(line)
                    rows[number] = line
                except BadRow as bad:
                    self._file.reject(number, bad)
            if rows:
                yield Batch(list(rows), [list(rows.values())] * len(columns))
