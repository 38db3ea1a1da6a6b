"""From logits to probabilities and losses."""

import math

import numpy as np
from numpy.typing import NDArray

from edgefl_models.scores import Score

LOGITS_AT_ONCE = 2**21


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def cross_entropy(logits: NDArray[np.float32], targets: NDArray[np.int64]) -> float:
    """Summed over the rows, in nats."""
    return -float(log_softmax(logits)[np.arange(len(targets)), targets].sum(dtype=np.float64))


def language_score(loss: float, **others: float) -> Score:
    return Score("loss", loss, False, {"perplexity": math.exp(min(loss, 100)), **others})
