"""What is normal on one device: its columns' scaling, and some of its rows. It stays there."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgefl_models.data import TextColumn
from edgefl_models.data.numbers import LARGEST, far_out
from edgefl_models.spec import Scaling

# A spec's feature. Its "required" says that the fleet's scaling cannot stand in for a device's.
DEVICE_SCALING = "device-scaling"
NORMAL = "normal"  # in a batch: each example's Normal, or None
WHOLE_DEVICE = ""  # among the names of its series

FEWEST_ROWS = 30  # of a series, for a scaling of its own

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Normal:
    """Of one series, or of all a device's rows. A spread is 0 where a column never varied."""

    centre: Floats
    spread: Floats
    stretches: Floats | None = None  # (count, rows, columns), for fitting a threshold

    @classmethod
    def fit(cls, columns: list[Floats], fleet: Scaling) -> "Normal":
        kept = [each[np.isfinite(each) & ~far_out(each)].astype(np.float64) for each in columns]
        centre = [each.mean() if len(each) else fleet.centre[at] for at, each in enumerate(kept)]
        spread = [each.std() if len(each) and np.ptp(each) else 0 for each in kept]
        return cls(np.array(centre, np.float32), np.array(spread, np.float32))

    @classmethod
    def by_series(
        cls, columns: list[Floats], series: TextColumn, usual: NDArray[np.bool_], fleet: Scaling
    ) -> "Normals":
        """From the `usual` rows: of the whole device, and of each series that has enough."""
        rows = np.flatnonzero(usual)
        members = {WHOLE_DEVICE: rows}
        ordered = rows[np.argsort(series.codes[rows], kind="stable")]
        for own in np.split(ordered, np.flatnonzero(np.diff(series.codes[ordered])) + 1):
            if len(own) >= FEWEST_ROWS:
                members.setdefault(series[int(own[0])], own)
        return {name: cls.fit([c[own] for c in columns], fleet) for name, own in members.items()}

    def in_fleet_units(self, values: Floats, fleet: Scaling) -> Floats:
        """What a device with the fleet's scaling would have read, as a graph holds that scaling.

        Categories, which follow the numbers on the last axis, stay as they are.
        """
        count = len(self.centre)
        centre, spread = np.array(fleet.centre[:count]), np.array(fleet.spread[:count])
        gain = spread / np.where(self.spread > 0, self.spread, spread)
        moved = (values[..., :count].astype(np.float64) - self.centre) * gain + centre
        numbers = moved.clip(-LARGEST, LARGEST).astype(np.float32)
        return np.concatenate([numbers, values[..., count:]], -1)


Normals = Mapping[str, Normal]  # by series


def normal_of(normals: Normals, series: str) -> Normal | None:
    """A series that is new to the device is judged by all of its rows."""
    return normals.get(series) or normals.get(WHOLE_DEVICE)
