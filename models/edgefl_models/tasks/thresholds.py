"""From a window's signs of a fault to its anomaly score, on which 1 is the threshold."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# What the graph gives for each column, in this order. The errors are those of its prediction.
SIGNS = ("level", "mean error", "last error", "roughness")
# These were chosen on held-out normal rows with injected faults.
SHRINKAGE = 0.4  # of the signs' correlations, as few windows overstate them
DRIFT = 2.0  # a sign that moved between the halves of the normal rows may move on
QUANTILE = 0.99
MARGIN = 1.3  # the threshold, as a multiple of that quantile of the normal rows' distances
SMALLEST_SPREAD = 0.05  # of a sign, as a share of the fleet's
_NORMAL_QUANTILE = 2.326  # QUANTILE, of the standard normal distribution

Doubles = NDArray[np.float64]


class Threshold(NamedTuple):
    """A Mahalanobis distance from the normal signs, in units of the distance that is an alarm."""

    centre: Doubles
    whitening: Doubles  # symmetric but for its scales, so each output stays with its own sign

    @classmethod
    def of_fleet(cls, count: int) -> "Threshold":
        """For signs that the graph has standardized, by Wilson and Hilferty's chi-square."""
        variance = 2 / (9 * count)
        squared = count * (1 - variance + _NORMAL_QUANTILE * math.sqrt(variance)) ** 3
        return cls(np.zeros(count), np.eye(count) / (MARGIN * math.sqrt(squared)))

    @classmethod
    def fit(cls, signs: Doubles) -> "Threshold":
        """From normal windows, (count, signs), in the order of their time."""
        centre, half = signs.mean(0), len(signs) // 2
        covariance = (signs - centre).T @ (signs - centre) / len(signs)
        drift = signs[half:].mean(0) - signs[:half].mean(0)
        own = SHRINKAGE * covariance.diagonal() + DRIFT * drift**2 + SMALLEST_SPREAD**2
        covariance = (1 - SHRINKAGE) * covariance + np.diag(own)
        spread = np.sqrt(covariance.diagonal())
        sizes, axes = np.linalg.eigh(covariance / np.outer(spread, spread))
        whitening = (axes / np.sqrt(sizes)) @ axes.T / spread[:, None]
        distances = np.linalg.norm((signs - centre) @ whitening, axis=1)
        return cls(centre, whitening / (MARGIN * max(1.0, float(np.quantile(distances, QUANTILE)))))

    def parts(self, signs: NDArray[np.floating], trust: Doubles) -> Doubles:
        """Each column's part of one window's squared score. `trust` weighs each sign."""
        whitened = ((signs - self.centre) * trust) @ self.whitening
        return np.square(whitened).reshape(len(SIGNS), -1).sum(0)
