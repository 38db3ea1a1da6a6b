"""Learns from the attacker's own text how likely each token is, given one activation.

Shapes: N known tokens, U distinct ones, T tokens, V vocabulary, W width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from edgefl.audit.activations.matching import ridge

RIDGE = 0.01
OCCURRENCES_TO_TRUST = 3.0  # a token's own mean as much as what its embedding predicts
UNSEEN_SHARE = 0.1  # of the prior


class Inverter:
    """Linear discriminant analysis. A token that it never saw gets its mean from its embedding.

    The text has passed through the defence, so the covariance holds that defence's noise.
    """

    def __init__(self, activations: Tensor, ids: Tensor, table: Tensor) -> None:
        """(N, W), (N,) and (V, W)."""
        known, places, counts = ids.unique(return_inverse=True, return_counts=True)
        activations = F.normalize(activations)  # a defence may send some tokens faintly
        self._centre = activations.mean(0)
        x, presences = activations - self._centre, counts[:, None].float()
        sums = x.new_zeros(len(known), x.shape[1]).index_add_(0, places, x)  # (U, W)
        table, weights = table - table[ids].mean(0), presences**0.25
        mapping = ridge(weights * table[known], weights * sums / presences, RIDGE)
        sums += OCCURRENCES_TO_TRUST * table[known] @ mapping
        totals = presences + OCCURRENCES_TO_TRUST
        errors = x - (sums[places] - x) / (totals[places] - 1)  # each left out of its own mean
        variances, axes = torch.linalg.eigh(errors.T @ errors / len(errors))
        self._whiten = axes / (variances.clamp(min=0) + RIDGE * variances.mean() + 1e-12).sqrt()
        self._means = table @ (mapping @ self._whiten)
        self._means[known] = sums / totals @ self._whiten
        prior = x.new_full((len(table),), UNSEEN_SHARE / len(table))
        prior[known] += (1 - UNSEEN_SHARE) * counts / len(ids)
        self._bias = prior.log() - self._means.square().sum(1) / 2

    def log_odds(self, activations: Tensor) -> Tensor:
        """(T, W) -> (T, V)."""
        whitened = (F.normalize(activations) - self._centre) @ self._whiten
        return torch.addmm(self._bias, whitened, self._means.T)
