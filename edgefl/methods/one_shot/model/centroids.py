"""Where a device's examples lie, as k-means centroids of features that every party can compute."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from edgefl.methods.one_shot.model.reference import load_trunk
from edgefl_models.examples import Examples
from edgefl_models.training.trainer import Trainer
from edgefl_models.weights import Weights

MAX_EXAMPLES = 4096
ITERATIONS = 20

Points = NDArray[np.float32]


def feature_centroids(
    trainer: Trainer, trunk: Weights, examples: Examples, count: int, minimum: int, seed: int
) -> Points:
    network = load_trunk(trainer.network, trunk)
    with torch.no_grad():
        batches = examples.batches(trainer.micro_batch, MAX_EXAMPLES)
        features = torch.cat([network.features(network.tensors(batch)) for batch in batches])
    return centroids_of(F.normalize(features, dim=1).cpu().numpy(), count, minimum, seed)


def centroids_of(points: Points, count: int, minimum: int, seed: int) -> Points:
    """(count, W). Each is the mean of at least `minimum` different points; the rest are 0."""
    table = np.zeros((count, points.shape[1]), np.float32)
    # Copies of one row would fill a cluster, and give that row away.
    points = points[np.sort(np.unique(points.round(3), axis=0, return_index=True)[1])]
    if not (clusters := min(count, len(points) // minimum)):
        return table
    centres = points[np.random.default_rng(seed).choice(len(points), clusters, replace=False)]
    for _ in range(ITERATIONS):
        centres = _means(points, _nearest(points, centres))
    members = _nearest(points, centres)
    while (sizes := np.bincount(members, minlength=len(centres))).min() < minimum:
        centres = np.delete(centres, sizes.argmin(), axis=0)
        members = _nearest(points, centres)
    table[: len(centres)] = _means(points, members)
    return table


def _nearest(points: Points, centres: Points) -> NDArray[np.intp]:
    return (np.square(centres).sum(1) - 2 * points @ centres.T).argmin(1)


def _means(points: Points, members: NDArray[np.intp]) -> Points:
    return np.stack([points[members == cluster].mean(0) for cluster in np.unique(members)])
