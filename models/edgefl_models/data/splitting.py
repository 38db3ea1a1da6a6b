"""Dividing a file for a simulation: into training and test rows, and among devices."""

import csv
import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from edgefl_models.data import partitioning
from edgefl_models.data.guessing import (
    UNLABELLED_TASKS,
    guess_data,
    input_cells,
    named_columns,
    numeric_inputs,
)
from edgefl_models.data.list_tasks import list_columns
from edgefl_models.data.names import folded
from edgefl_models.data.partitioning import Integers, Units
from edgefl_models.data.reading import (
    column_kinds,
    is_plain_text,
    named_batches,
    read_table,
    sources,
)
from edgefl_models.data.table import STREAM_KEY
from edgefl_models.data.times import Recordings, alternates, filled_forward, recordings
from edgefl_models.data.timestamps import EARLIEST_EPOCH
from edgefl_models.errors import EdgeflError
from edgefl_models.settings import DataSettings

DEFAULT_DEVICES = 4
MAX_DEVICES = 2000
HELD_OUT_SHARE = 0.2


class Share(Struct, frozen=True):
    """One device's partition of a data set: its file, and how many rows of each label."""

    name: str
    path: Path
    rows: int
    labels: dict[str, int]


class _Rows:
    """A table, read in full so that errors name the user's file and not a copy."""

    def __init__(
        self, path: Path, data: DataSettings, by: str | None = None, time: str | None = None
    ) -> None:
        self.path = path
        self.data = data = guess_data(path, data)
        inputs = data.inputs or ()
        self.used = named_columns(data) + ([by] if by else [])
        self.lists = list_columns(data)
        self.kinds = column_kinds(path, self.used, self.lists)
        cells = input_cells(data, self.kinds)
        numbers = numeric_inputs(data) if cells == "number" else []
        self.paths = inputs if cells == "path" else ()  # a copy lies elsewhere than its original
        self.label = data.target if data.task == "classify" else None
        self.together = data.group
        if data.task == "regress" and data.target:
            numbers.append(data.target)
        if data.task == "span-qa":
            self.together = next((n for n in inputs if folded(n) == "context"), data.group)
        text = [name for name in (self.label, self.together, by) if name]
        self.table = read_table(
            path,
            text=text,
            numbers=numbers,
            missing=data.missing or (),
            time=time or data.time,
            day_first=data.day_first,
            unread=self.used,
        )

    def classes(self) -> Integers:
        if self.label:
            return self.table.text[self.label].codes
        if self.data.task == "regress" and self.data.target and not self.data.window:
            ranks = self.table.numbers[self.data.target].argsort(kind="stable").argsort()
            return ranks * 10 // len(ranks)
        return np.zeros(self.table.rows, np.uint8)

    def units(self) -> list[Units]:
        """Ways to keep rows together, from the best to the finest."""
        classes = self.classes()
        ways = [self.table.text[self.together].codes] if self.together else []
        if self.data.window:
            window, series = self.data.window, self._recordings(self.data.window)
            order = series.rows(np.arange(self.table.rows))
            for count in (20, self.table.rows):
                ways.append(keys := np.empty(self.table.rows, np.int64))
                keys[order] = partitioning.stretches(classes[order], series.breaks, window, count)
        else:
            ways.append(np.arange(self.table.rows))
        return [partitioning.units_of(keys, classes) for keys in ways]

    def _recordings(self, window: int) -> Recordings:
        group = self.data.group
        gather = bool(group and alternates(self.table.text[group].codes, window))
        return recordings(self.table, group, window, gather)

    def unbroken_parts(self, devices: int) -> Integers | None:
        """A stretch of time for each device, unless there are groups enough to deal out whole.

        Stretches from several times would read as one series that jumps.
        """
        if self.together and len(self.table.text[self.together].values) >= devices:
            return None
        rows, span = self.table.rows, (self.data.window or 0) + (self.data.horizon or 0)
        if rows < devices * span:
            raise EdgeflError(
                f"{self.path} has only {rows:,} rows to train on, and each of {devices:,} devices "
                f"needs {span:,}. Lower simulate.devices or data.window, or add rows."
            )
        return self._recordings(self.data.window or 0).places(rows) * devices // rows

    def held_out(self, subject: str | None, seed: int) -> Iterator[Integers]:
        """Ways to choose the test rows, from the best: each keeps from training what it can."""
        ways, classes, times = self.units(), self.classes(), self.table.times
        if times is not None and np.isfinite(times).any():
            times = filled_forward(times)
        else:  # a series without times is in the order of its rows
            times = np.arange(self.table.rows, dtype=np.float64) if self.data.window else None
        random = partial(np.random.default_rng, abs(seed))
        if subject:
            codes = self.table.text[subject].codes
            people = partitioning.units_of(codes, np.zeros_like(classes))
            owners = partitioning.held_out(people, HELD_OUT_SHARE, random())
            if 0 < owners.mean() < 0.5 and np.isin(classes, classes[owners == 0]).all():
                yield owners
        if not self.data.window and (repeats := self._repeats()) is not None:
            ways.insert(len(ways) - 1, partitioning.units_of(repeats, classes))
        if self.data.window and self.together and times is not None:
            is_late = times > np.quantile(times, 1 - HELD_OUT_SHARE)
            if _are_concurrent(ways[0], times) and np.isin(classes, classes[~is_late]).all():
                yield is_late.astype(np.int8)
        for units in ways:
            if times is None:
                yield partitioning.held_out(units, HELD_OUT_SHARE, random())
            else:
                kinds = units if self.label else units._replace(classes=0 * units.classes)
                yield partitioning.latest(kinds, times, HELD_OUT_SHARE)

    def _repeats(self) -> Integers | None:
        """For each row, the first with the same inputs. None if inputs are few and must recur."""
        inputs = self.data.inputs or ()
        columns: list[NDArray[Any]] = [
            self.table.numbers[n] for n in inputs if n in self.table.numbers
        ]
        if not columns:
            texts = read_table(self.path, text=inputs, unread=self.used, lists=self.lists).text
            columns = [column.codes[: self.table.rows] for column in texts.values()]
        _, first, of_row = np.unique(
            np.stack(columns, 1), axis=0, return_index=True, return_inverse=True
        )
        enough = min(100, self.table.rows // 4), 5 * len(np.unique(self.classes()))
        return first[of_row.ravel()] if len(first) >= max(enough) else None

    def write(self, owners: Integers, stems: Sequence[Path]) -> list[Path]:
        """A file for each owner. Sensor files stay apart in a folder, so no window joins two."""
        names, apart = list(self.kinds), bool(self.data.window and self.table.gaps)
        names += [] if self.table.streams is None else [STREAM_KEY]
        paths = [stem if apart else stem.with_suffix(".csv") for stem in stems]
        begun: set[Path] = set()
        start = 0
        for number, (file, source) in enumerate(sources(self.path, self.used), 1):
            for lines, columns in named_batches(file, source, names, names, self.paths, self.lists):
                span = slice(start, start := start + len(lines))
                cells = dict(zip(names, columns, strict=True))
                for name, values in self.table.numbers.items():
                    if "," in "".join(cells.get(name, ())):
                        cells[name] = values[span].astype(str).tolist()
                owned: dict[int, list[tuple[str, ...]]] = {}
                # Rows added since the first reading have no owner.
                rows = zip(*cells.values(), strict=False)
                for owner, row in zip(owners[span].tolist(), rows, strict=False):
                    owned.setdefault(owner, []).append(row)
                for owner, its_rows in owned.items():
                    path = paths[owner] / f"{number}.csv" if apart else paths[owner]
                    path.parent.mkdir(parents=True, exist_ok=True)
                    is_new = path not in begun
                    begun.add(path)
                    with path.open("w" if is_new else "a", encoding="utf-8", newline="") as copy:
                        csv.writer(copy).writerows([names, *its_rows] if is_new else its_rows)
        return paths

    def shares(self, owners: Integers, names: list[str], folder: Path) -> list[Share]:
        paths = self.write(owners, [folder / name for name in names])
        labels: list[dict[str, int]] = [{} for _ in names]
        if self.label:
            column = self.table.text[self.label]
            keys = owners.astype(np.int64) * len(column.values) + column.codes
            for key, count in zip(*np.unique(keys, return_counts=True), strict=True):
                owner, code = divmod(int(key), len(column.values))
                if column.values[code]:
                    labels[owner][column.values[code]] = int(count)
        return list(map(Share, names, paths, np.bincount(owners).tolist(), labels))


def _are_concurrent(groups: Units, times: NDArray[np.float64]) -> bool:
    """Whether groups cover the same dates, so that one left whole would show another's future."""
    if np.median(times) < EARLIEST_EPOCH:
        return False
    starts, ends = np.full(len(groups.sizes), np.inf), np.full(len(groups.sizes), -np.inf)
    np.minimum.at(starts, groups.of_row, times)
    np.maximum.at(ends, groups.of_row, times)
    return bool((ends - starts).sum() > 1.5 * np.ptp(times))


def _write_text(path: Path, shares: Sequence[float], paths: Sequence[Path]) -> list[int]:
    text = "\n".join(read_table(path, text=["text"]).text["text"])
    parts = partitioning.text_parts(text, np.array(shares))
    if not all(part.strip() for part in parts):
        raise EdgeflError(f"{path} is too short to cut into {len(parts)} parts. Add text.")
    parts = [part.removesuffix("\n") + "\n" for part in parts]
    for part, copy in zip(parts, paths, strict=True):
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(part, encoding="utf-8")
    return [part.count("\n") for part in parts]


def hold_out(
    path: Path | str,
    data: DataSettings,
    folder: Path,
    seed: int,
    *,
    time: str | None = None,
    subject: str | None = None,
) -> tuple[Path, Path]:
    """Writes a training file and a test file, the second with about a fifth of the rows.

    Those are whole subjects' if that column is named, and else the latest if `time` is.
    """
    path = Path(path)
    if is_plain_text(path, named_columns(data)):
        paths = folder / "train.txt", folder / "test.txt"
        _write_text(path, [0.9, 0.1], paths)
        return paths
    rows = _Rows(path, data, subject, time)
    for owners in rows.held_out(subject, seed):
        if owners.any():
            train, test = rows.write(owners, [folder / "train", folder / "test"])
            return train, test
    raise EdgeflError(
        f"{path} has too few rows of each kind to hold some out. Add rows, or give a test file."
    )


def _alpha(scheme: str) -> float | None:
    if scheme == "iid":
        return None
    number = re.fullmatch(r"dirichlet:\s*(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", scheme)
    if number and 0 < (alpha := float(scheme.partition(":")[2])) < math.inf:
        return alpha
    raise EdgeflError(
        f'simulate.partition is "{scheme}". Write "iid", "file", "column:NAME", or "dirichlet:A" '
        "with A above 0, such as 0.3."
    )


def _numbered(devices: int) -> list[str]:
    return [f"device-{number:0{len(str(devices))}}" for number in range(1, devices + 1)]


def device_names(titles: Sequence[str]) -> list[str]:
    """As near to these as a device's name may be, or numbers if that would confuse two."""
    names = [re.sub("[^a-z0-9]+", "-", title.lower()).strip("-")[:63] for title in titles]
    return names if all(names) and len(set(names)) == len(names) else _numbered(len(names))


def _by_column(rows: _Rows, name: str, devices: int | None, folder: Path) -> list[Share]:
    column = rows.table.text[name]
    values = column.values
    if "" in values:
        place = rows.table.place(int(np.argmax(column.codes == values.index(""))))
        raise EdgeflError(f'{place}: column "{name}" is empty, so no device owns it. Fill it in.')
    devices = devices or len(values)
    if devices > min(len(values), MAX_DEVICES):
        raise EdgeflError(
            f'{rows.path}: column "{name}" has {len(values):,} different values. '
            f"Set simulate.devices to at most {min(len(values), MAX_DEVICES):,}."
        )
    titles = [f"{name} {value}" for value in values]
    names = _numbered(devices) if devices < len(values) else device_names(titles)
    return rows.shares(column.codes.astype(np.int64) % devices, names, folder)


def partition(
    path: Path | str,
    data: DataSettings,
    scheme: str,
    devices: int | None,
    folder: Path,
    seed: int,
    *,
    time: str | None = None,
) -> list[Share]:
    """Writes a file for each device, by the scheme "iid", "dirichlet:A" or "column:NAME"."""
    path = Path(path)
    if devices is not None and not 1 <= devices <= MAX_DEVICES:
        raise EdgeflError(f"simulate.devices is {devices}. Choose from 1 to {MAX_DEVICES:,}.")
    if scheme.startswith("column:") and (by := scheme.removeprefix("column:").strip()):
        return _by_column(_Rows(path, data, by), by, devices, folder)
    alpha = _alpha(scheme)
    names = _numbered(devices := devices or DEFAULT_DEVICES)
    random = np.random.default_rng(abs(seed))
    if is_plain_text(path, named_columns(data)):
        sizes = np.full(devices, 1 / devices)
        if alpha:
            sizes = 0.1 * sizes + 0.9 * random.dirichlet(np.full(devices, alpha))
        paths = [folder / f"{name}.txt" for name in names]
        lines = _write_text(path, sizes.tolist(), paths)
        return [Share(*share, {}) for share in zip(names, paths, lines, strict=True)]
    rows = _Rows(path, data, time=time)
    if data.task in UNLABELLED_TASKS and (owners := rows.unbroken_parts(devices)) is not None:
        return rows.shares(owners, names, folder)
    for units in rows.units():
        if len(units.sizes) >= devices:
            if alpha:
                owners = partitioning.dirichlet_owners(units, devices, alpha, random)
            else:
                owners = partitioning.iid_owners(units, devices, random)
            return rows.shares(owners, names, folder)
    raise EdgeflError(
        f"{path} has only {len(units.sizes):,} {'windows' if data.window else 'rows'} for "
        f"{devices:,} devices. Lower simulate.devices, or add rows."
    )
