"""How many threads to train with, where the owner has not said.

The number changes a round's bits, so it follows from the model and the data, never from the load.
"""

import math
import os

import numpy as np

from edgefl_models.examples import Batch, Examples
from edgefl_models.modalities import Modality, modality_of
from edgefl_models.modalities.media import MediaModality
from edgefl_models.tasks.heads.base import Network

# Weights times a batch's positions. Below this, threads gain little on idle cores, and on busy ones
# they wait for each other longer than they work.
SHARED_FROM_WORK = 10**9
MEASURED_EXAMPLES = 8


def threads_for(network: Network, examples: Examples, batch: int) -> int:
    weights = sum(each.numel() for each in (*network.parameters(), *network.buffers()))
    modality, measured = modality_of(network.spec), examples.batches(1, MEASURED_EXAMPLES)
    positions = np.mean([_positions(each, modality) for each in measured])
    work = weights * positions * min(batch, len(examples))
    return (os.cpu_count() or 1) if work >= SHARED_FROM_WORK else 1


def _positions(example: Batch, modality: Modality) -> int:
    """Its tokens, or its rows of numbers."""
    if isinstance(modality, MediaModality):
        return modality.max_tokens
    if "values" in example:
        return math.prod(example["values"].shape[:-1])
    return max((each.size for each in example.values()), default=1)
