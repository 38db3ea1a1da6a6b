"""Finding a column whatever the case and spacing of its name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from edgefl_models.data.lines import shown
from edgefl_models.errors import EdgeflError

COUNTER_NAME = re.compile(r"id|index|idx|row|no\.?|nr|#|record|unnamed.*")


def folded(name: str) -> str:
    # NumPy and many loggers write the header as a comment.
    name = unicodedata.normalize("NFKC", name).strip().removeprefix("# ")
    return re.sub(r"[\s_-]+", "_", name.casefold())


def meaning(label: str) -> str:
    """The same for 1 and 1.0, and for Idle and idle. Single letters may differ by their case."""
    if whole := re.fullmatch(r"([+-]?\d{1,15})(\.0+)?", label):
        return str(int(whole[1]))
    plain = " ".join(unicodedata.normalize("NFKC", label).split())
    return plain.casefold().removesuffix(".") if len(plain) > 2 else plain


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(shown, names[:12])) + (", ..." if len(names) > 12 else "")


class ColumnNames:
    """A header, in which a column is found whatever the case and spacing of its name."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self._path = path
        self._names = names
        self._positions: dict[str, list[int]] = defaultdict(list)
        for position, name in enumerate(names):
            self._positions[folded(name)].append(position)

    def __contains__(self, name: str) -> bool:
        return folded(name) in self._positions

    def position(self, name: str) -> int:
        if name not in self:
            near = get_close_matches(name, self._names, n=1)
            advice = f"Did you mean {shown(near[0])}?" if near else "Rename one, or change the job."
            raise EdgeflError(
                f"{self._path} has no column {shown(name)}. "
                f"Its columns are {listed(self._names)}. {advice}"
            )
        alike = self._positions[folded(name)]
        found = [position for position in alike if self._names[position] == name] or alike
        if len(found) > 1:
            raise EdgeflError(
                f"{self._path}: columns {found[0] + 1} and {found[1] + 1} are both named "
                f"{shown(name)}. Rename or remove one."
            )
        return found[0]
