"""Plain text, as a table with one column. It has no header, so any name fits it."""

from collections.abc import Collection, Iterator, Sequence

from edgefl_models.data.lines import BadRow, Batch, DataFile, check_intact


class PlainText:
    delimiter = ""

    def __init__(self, file: DataFile, wanted: Collection[str]) -> None:
        self.names = list(wanted) if len(wanted) == 1 else ["text"]
        self.keeps_blank_lines = True
        self._file = file

    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        for first, block in self._file.blocks():
            rows = {}
            for number, line in enumerate(block.split("\n"), first):
                try:
                    check_intact(line)
                    if self.keeps_blank_lines or line.strip():
                        rows[number] = line
                except BadRow as bad:
                    self._file.reject(number, bad)
            if rows:
                yield Batch(list(rows), [list(rows.values())] * len(columns))
