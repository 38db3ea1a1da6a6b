"""What anyone who holds a model's weights can ask of it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from edgefl_models.examples import NO_TARGET, Examples
from edgefl_models.heads.base import Network, Tensors
from edgefl_models.heads.language import NextToken, Translator
from edgefl_models.training.optimizer import load_weights
from edgefl_models.weights import Weights

PROBED_ROWS = 64
PROBED_TEXTS = 8
PROBED_POSITIONS = 128

Floats = NDArray[np.floating]


@contextmanager
def _holding(network: Network, weights: Weights) -> Iterator[None]:
    """Without label smoothing, under which a memorized row's loss would rise again."""
    load_weights(network, network.spec, weights)
    network.eval()
    backbone, smoothing = network.backbone, network.backbone.label_smoothing
    backbone.label_smoothing = 0.0
    try:
        yield
    finally:
        backbone.label_smoothing = smoothing
        backbone.penalty()
        backbone.take_expert_counts()


def losses(network: Network, weights: Weights, examples: Examples, limit: int) -> Floats:
    """Of each example on its own, for a random `limit` of them."""
    random, found = np.random.default_rng(0), []
    # Without a generator, span-qa gives texts to answer and no target.
    varied = random if network.spec.task == "span-qa" else None
    with _holding(network, weights):
        for index in random.permutation(len(examples))[:limit]:
            row = network.tensors(examples.take(np.array([index]), varied))
            # Gradients stay on: a language head takes some to compute a long row's loss.
            found.append(network.loss(row).item())
            network.backbone.penalty()
    return np.array(found)


def mean_logits(network: Network, weights: Weights, examples: Examples) -> Floats:
    """How much a classifier leans to each label, or a language model to each token."""
    count = PROBED_ROWS if network.spec.task == "classify" else PROBED_TEXTS
    batch = network.tensors(next(examples.batches(count, count)))
    with _holding(network, weights), torch.no_grad():
        if network.spec.task == "classify":
            return network(batch).mean(0).cpu().numpy()
        hidden = _hidden(network, batch)[batch["target"] != NO_TARGET]
        some = hidden[:: 1 + len(hidden) // PROBED_POSITIONS]
        return network.backbone.logits(some).mean(0).cpu().numpy()


def _hidden(network: Network, batch: Tensors) -> torch.Tensor:
    backbone, mask = network.backbone, batch["mask"]
    if isinstance(network, Translator):
        real = batch["target"] != NO_TARGET
        return backbone.decode(batch["written"], real, None, network.read(batch), mask)[0]
    if isinstance(network, NextToken):
        return backbone.decode(batch["ids"], mask)[0]
    return backbone.encode(batch["ids"], mask)
