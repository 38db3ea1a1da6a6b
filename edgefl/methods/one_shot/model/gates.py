"""What torch and the exported graph agree on about a gate."""

import numpy as np
from numpy.typing import NDArray

from edgefl_models.weights import Weights

# A gate is centroids, or a linear layer with a weight for each expert's vote on each label.
CENTROIDS = "centroids"
WEIGHT, BIAS, TRUST = "weight", "bias", "trust"

TEMPERATURE = 0.05
FADE = 0.2  # in scores
MIN_FADE = 1e-4  # keeps tied experts from dividing by zero
MIN_CHANCE = 1e-30


def centroid_gate(tables: list[NDArray[np.float32]]) -> Weights:
    """One table of centroids for each expert. A row of zeros, for none, has a cosine of 0."""
    centroids = np.stack(tables)
    lengths = np.sqrt(np.square(centroids).sum(-1, keepdims=True))
    return {CENTROIDS: centroids / np.maximum(lengths, np.float32(1e-12))}
