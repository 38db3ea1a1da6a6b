"""CSV and its kin."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import repeat

from edgefl_models.data.header import ANNOTATION, TableHeader
from edgefl_models.data.lines import (
    HALF_WRITTEN,
    MAX_ROW_CHARACTERS,
    BadRow,
    DataFile,
    RowBlock,
    check_intact,
    is_damaged,
)
from edgefl_models.data.names import folded

# Lines that an unclosed quote took are read again. This keeps that work linear.
_MAX_REREADS_PER_LINE = 20


def _bad_quote(what: str) -> BadRow:
    advice = 'Put quotes around the whole cell, and write each one inside it twice ("").'
    return BadRow("stray quote", f"{what}. {advice}")


class Delimited:
    """A reader of one file of delimited rows."""

    def __init__(self, file: DataFile, header: TableHeader) -> None:
        self.names = header.names
        self.delimiter = header.delimiter
        self._file = file
        self.unit_rows = header.unit_rows
        self._header_line = header.line + header.unit_rows
        # A restarted logger writes these again too.
        self._units = set(file.head(self._header_line)[header.line :]) if self.unit_rows else ()
        self._named = max(position for position, name in enumerate(self.names, 1) if name)
        self._blocks = file.blocks()
        self._waiting: deque[tuple[int, str]] = deque()
        self._rereads = 0
        self._edge_cells: dict[int, set[str]] = {0: set(), -1: set()}
        self._folded = list(map(folded, self.names))
        self._known = set(self._folded)
        self._order = list(range(len(self.names)))  # where each column stands now
        words = set(re.findall(r"[^\W_]+", " ".join(self.names).casefold()))
        self._header_words = sorted(words, key=len, reverse=True)[:8]

    def batches(self, columns: Sequence[int]) -> Iterator[RowBlock]:
        for first, block in self._blocks:
            lines = block.split("\n")
            if first > self._header_line and self._is_regular(block, lines):
                cells = block.replace("\n", self.delimiter).split(self.delimiter)
                picked = [cells[self._order[column] :: len(self.names)] for column in columns]
                yield RowBlock(range(first, first + len(lines)), picked)
                continue
            self._waiting.extend(enumerate(lines, first))
            while self._waiting:
                if rows := dict(self._rows(len(self._waiting))):
                    picked = [[row[column] for row in rows.values()] for column in columns]
                    yield RowBlock(list(rows), picked)

    def _is_regular(self, block: str, lines: list[str]) -> bool:
        """Whether splitting at each delimiter is all that these lines need."""
        return (
            '"' not in block
            and set(map(str.count, lines, repeat(self.delimiter))) == {len(self.names) - 1}
            and all(map(str.strip, lines, repeat(self.delimiter + " \t\xa0")))
            and not all(map(block.casefold().__contains__, self._header_words))
            and not is_damaged(block)
            and not (self._units and any(line in self._units for line in lines))
        )

    def _rows(self, limit: int) -> Iterator[tuple[int, list[str]]]:
        for _ in range(limit):
            if not self._waiting:
                return
            number, line = self._waiting.popleft()
            if number <= self._header_line or line in self._units or ANNOTATION.match(line):
                continue
            try:
                check_intact(line := line.removeprefix("\ufeff"))  # joined files keep theirs
                cells = self._unquote(number, line) if '"' in line else line.split(self.delimiter)
                if not "".join(cells).strip(" \t\xa0"):
                    continue
                self._check_width(cells)
                cells += [""] * (len(self.names) - len(cells))
                if not self._take_as_header(cells):
                    for edge, seen in self._edge_cells.items():
                        if len(seen) < 1000:
                            seen.add(cells[edge])
                    yield number, [cells[position] for position in self._order]
            except BadRow as bad:
                self._file.reject(number, bad)

    def _take_as_header(self, cells: list[str]) -> bool:
        """A restarted logger writes it again, and joined files may differ in their order."""
        # In one column, it could as well be data.
        if len(self.names) == 1 or folded(cells[0]) not in self._known:
            return False
        names = list(map(folded, cells[: len(self.names)]))
        if sorted(names) != sorted(self._folded):
            return False
        positions = range(len(names))
        old, new = (sorted(positions, key=each.__getitem__) for each in (self._folded, names))
        self._order = [now for _, now in sorted(zip(old, new, strict=True))]
        return True

    def _check_width(self, cells: list[str]) -> None:
        if len(cells) < self._named:
            advice = "Complete the row or remove it."
        elif "".join(cells[len(self.names) :]).strip():
            advice = f"Put quotes around a cell that holds {self.delimiter!r}, or remove the row."
        else:
            return
        counts = f"{len(cells)} cell{'s' * (len(cells) > 1)} where the header has {self._named}"
        raise BadRow("wrong number of cells", f"the row has {counts}. {advice}")

    def _unquote(self, number: int, line: str) -> list[str]:
        taken: list[tuple[int, str]] = []
        try:
            cells = self._parse(line, taken)
            if taken:
                check_intact("".join(cells))
                self._check_width(cells)
                self._check_swallowed([line, *(text for _, text in taken)])
            return cells
        except BadRow as bad:
            self._rereads += len(taken)
            if self._rereads > _MAX_REREADS_PER_LINE * (number + len(taken)):
                raise self._file.error(number, bad.message) from None
            literal = line.split(self.delimiter)
            # Many programs write tab-separated files with no quoting at all.
            is_literal = self.delimiter == "\t" and len(literal) == len(self.names)
            if bad.cause != HALF_WRITTEN or is_literal:
                self._waiting.extendleft(reversed(taken))
            if is_literal:
                return literal
            raise

    def _parse(self, line: str, taken: list[tuple[int, str]]) -> list[str]:
        lines = self._continued(line, taken)
        try:
            return next(
                csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
            )
        except csv.Error:
            if taken:
                raise _bad_quote("a quote opens here and is not closed properly") from None
        # Spaces may follow a closing quote; nothing else may.
        cells = next(csv.reader([line], delimiter=self.delimiter, skipinitialspace=True))
        self._check_width(cells)
        undoubled = line.replace('""', '"')
        if all(f'"{cell.rstrip()}"' in undoubled or cell in line for cell in cells):
            return cells
        raise _bad_quote("text follows a closing quote")

    def _continued(self, line: str, taken: list[tuple[int, str]]) -> Iterator[str]:
        yield line + "\n"
        characters = len(line)
        while characters < MAX_ROW_CHARACTERS:
            if not self._waiting:
                if (more := next(self._blocks, None)) is None:
                    break
                self._waiting.extend(enumerate(more[1].split("\n"), more[0]))
            taken.append(self._waiting.popleft())
            characters += len(taken[-1][1]) + 1
            yield taken[-1][1] + "\n"
        whole_rows = sum(text.count(self.delimiter) >= self._named - 1 for _, text in taken)
        if self._file.growing and not self._waiting and 2 * whole_rows <= len(taken):
            raise BadRow(HALF_WRITTEN, "the last row is not finished. Close its quote.")
        raise _bad_quote("a quote opens here and never closes")

    def _check_swallowed(self, lines: list[str]) -> None:
        """Two stray quotes make one valid cell of all the rows between them."""
        rows = [line.split(self.delimiter) for line in lines if line.strip()]
        if len(self.names) == 1 or any(len(row) != len(self.names) for row in rows):
            return
        # A label inside the quotes is one that this row, or an earlier one, has outside them.
        holds_label = any(
            row[edge] and (row[edge] == outside[edge] or row[edge] in self._edge_cells[edge])
            for edge, outside, inside in ((0, rows[0], rows[1:]), (-1, rows[-1], rows[:-1]))
            for row in inside
        )
        # Prose has a space after its punctuation, and no tabs.
        is_packed = all(cell[:1].strip() for row in rows for cell in row[1:])
        if holds_label or (is_packed and (len(rows) > 2 or self.delimiter == "\t")):
            raise _bad_quote(f"a quote opens here and joins {len(rows)} rows into one")
