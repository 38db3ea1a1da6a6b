"""Limits how far one update can move the model.

The usual norm is known only when a round closes. So updates are sorted into bands, by the power of
two of their norm, and a whole band shrinks or stays. A mean then needs one sum for each band.
"""

import math
import statistics
from collections import defaultdict

UNUSUAL = 3  # times the usual norm
MIN_FOR_A_MEDIAN = 3
LOWEST_BAND = 2.0**-12


class NormBound:
    """One round's norm clipping, to a stated bound or to one that follows the usual norm."""

    def __init__(self, setting: float | None, usual_before: float | None) -> None:
        self._setting, self._usual_before = setting, usual_before
        self._norms: dict[str, float] = {}

    def record(self, device: str, norm: float) -> None:
        self._norms[device] = norm

    def factor_on_arrival(self, device: str) -> float:
        """What a bound that the job states leaves of the update."""
        norm = self._norms[device]
        return self._setting / norm if self._setting and norm > self._setting else 1.0

    def band(self, device: str) -> int:
        if self._setting is not None:
            return 0
        return math.frexp(max(self._norms[device], LOWEST_BAND))[1]

    def band_factors(self) -> dict[int, float]:
        """A band shrinks to the usual norm if all of it is unusual. The others stay as they are."""
        bands, usual = defaultdict(list), self._usual()
        for device, norm in self._norms.items():
            bands[self.band(device)].append(norm)
        follows = self._setting is None
        return {
            band: usual / max(norms) if follows and min(norms) > UNUSUAL * usual else 1.0
            for band, norms in bands.items()
        }

    def outliers(self) -> set[str]:
        """A stated bound that cuts most updates singles nobody out."""
        usual = self._usual()
        limit = UNUSUAL * usual
        if self._setting and self._setting >= usual:
            limit = min(limit, self._setting)
        return {device for device, norm in self._norms.items() if norm > limit}

    def usual_for_next_round(self) -> float:
        """It follows a lasting rise, but no single update can raise it far."""
        return min(self._median(), UNUSUAL * self._usual())

    def _usual(self) -> float:
        if self._usual_before and len(self._norms) < MIN_FOR_A_MEDIAN:
            return self._usual_before
        return self._median()

    def _median(self) -> float:
        return statistics.median_low([norm for norm in self._norms.values() if norm] or [0.0])
