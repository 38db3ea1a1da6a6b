"""IntactOFL: trains a gate on inputs that a generator makes up, as the gateway has no rows.

The generator aims at inputs on which the mixture gives a chosen label while its experts disagree.
The gate learns from the growing pool of them. Shapes: B rows, E experts, K labels, W width.
"""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgefl_models.backbones.base import Runtime
from edgefl_models.heads.base import Tensors, load_network
from edgefl_models.kit import Kit
from edgefl_models.mixture.generators import generator_for
from edgefl_models.mixture.layout import Mixture
from edgefl_models.mixture.panel import Panel
from edgefl_models.mixture.reference import gate_scores
from edgefl_models.weights import Weights

BATCH = 64
GENERATOR_LR = 3e-3
GATE_HIDDEN = 64
GATE_LR = 1e-2
GATE_BATCH = 256
GATE_STEPS = 4  # for each of the generator's
BALANCE = 0.1
MOST_POOLED = 65_536


def train_gate(
    kit: Kit,
    mixture: Mixture,
    steps: int,
    seed: int,
    code: Path | None = None,
    stopped: Callable[[], bool] = bool,
) -> Weights:
    """The same arguments give the same gate on one machine."""
    torch.set_num_threads(1)
    panel = Panel(load_network(kit.folder, kit.blueprint, Runtime(code=code)), mixture)
    torch.manual_seed(seed)
    generator, gate = generator_for(kit), _new_gate(panel.width, mixture.size)
    makes = torch.optim.Adam(generator.parameters(), GENERATOR_LR)
    routes = torch.optim.Adam(gate.values(), GATE_LR)
    size = min(steps * BATCH, MOST_POOLED)
    pooled_features, pooled_votes = torch.empty(size, panel.width), torch.empty(size, mixture.size)
    for step in range(steps):
        if stopped():
            break
        labels = torch.randint(len(kit.blueprint.labels), (BATCH,))
        made_up = generator(labels)
        features, chances = panel.features(made_up), panel.log_chances(made_up)  # (B, E, K)
        votes = chances[torch.arange(BATCH), :, labels]
        disagreement = chances.detach().exp().var(1).sum(1) + 1e-8
        losses = _losses(gate_scores(gate, features).detach(), votes)
        _descend(makes, (losses * disagreement).sum() / disagreement.sum())

        places = slice(first := step * BATCH % size, first + BATCH)
        pooled_features[places], pooled_votes[places] = features, votes.detach()
        for _ in range(GATE_STEPS):
            rows = torch.randint(min(size, (step + 1) * BATCH), (GATE_BATCH,))
            scores = gate_scores(gate, pooled_features[rows])
            load = scores.softmax(1).mean(0)
            imbalance = mixture.size * load.square().sum()  # 1 for an even load
            _descend(routes, _losses(scores, pooled_votes[rows]).mean() + BALANCE * imbalance)
    return {name: tensor.detach().numpy() for name, tensor in gate.items()}


def _new_gate(width: int, experts: int) -> Tensors:
    """It starts as the uniform ensemble."""
    values = {
        "hidden.weight": torch.randn(GATE_HIDDEN, width),
        "hidden.bias": torch.zeros(GATE_HIDDEN),
        "out.weight": torch.zeros(experts, GATE_HIDDEN),
        "out.bias": torch.zeros(experts),
    }
    return {name: nn.Parameter(tensor) for name, tensor in values.items()}


def _losses(scores: Tensor, votes: Tensor) -> Tensor:
    """The mixture's cross-entropy, from each expert's log-chance of the row's label."""
    return -(F.log_softmax(scores, 1) + votes).logsumexp(1)


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
