"""Multi-Krum: the weighted mean of the updates that lie nearest to their neighbours."""

import numpy as np

from edgefl.aggregation.kept_updates import Floats, KeptUpdates


class Krum(KeptUpdates):
    """The Multi-Krum aggregator (Blanchard et al., 2017)."""

    def _change(self) -> Floats:
        count, bad = len(self._kept), self._max_bad()
        products = np.zeros((count, count))
        for _, block in self._blocks():
            exact = block.astype(np.float64)
            products += exact @ exact.T
        lengths = products.diagonal()
        squared_distances = np.sort(lengths[:, None] + lengths - 2 * products, axis=1)
        scores = squared_distances[:, 1 : 1 + max(1, count - bad - 2)].sum(1)
        weights = np.array([kept.weight.weight for kept in self._kept.values()])
        weights[np.argsort(scores, kind="stable")[count - bad :]] = 0
        shares = (self._factors() * weights / weights.sum())[:, None]
        means = [(block * shares).sum(0).astype(np.float32) for _, block in self._blocks()]
        return np.concatenate(means)
