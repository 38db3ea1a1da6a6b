"""From logits to probabilities and losses."""

import numpy as np
from numpy.typing import NDArray


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def cross_entropy(logits: NDArray[np.float32], targets: NDArray[np.int64]) -> float:
    """Summed over the rows, in nats."""
    return -float(log_softmax(logits)[np.arange(len(targets)), targets].sum(dtype=np.float64))
