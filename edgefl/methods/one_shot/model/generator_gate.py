"""After IntactOFL: with no rows at the gateway, a gate learns from a generator's inputs.

The generator aims at inputs to which the experts give a chosen label, most of all where they
disagree. The gate learns which of them did. Shapes: N rows, E experts, K labels, W width.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from edgefl.methods.one_shot.model.gates import BIAS, TRUST, WEIGHT
from edgefl.methods.one_shot.model.generators import ExpertEnsemble, Generator, generator_for
from edgefl_models.architectures.base import Runtime
from edgefl_models.mixture_layout import Mixture
from edgefl_models.package import ModelPackage
from edgefl_models.tasks.heads.base import Tensors, load_network
from edgefl_models.weights import Weights

BATCH = 64
GENERATOR_LR = 1e-2
# At 1 the generator is content to fool one expert. Lower, it must convince all who know the label.
CONSENSUS = 0.3
WARM_UP_SHARE = 1 / 6
MAX_POOLED_STEPS = 1000
# Made-up inputs are unlike real ones, so a gate that fits them closely routes real ones badly.
WEIGHT_DECAY = 0.5
GATE_ITERATIONS = 30


class SamplePool(NamedTuple):
    """Generated inputs, as the gate learns from them."""

    features: Tensor  # (N, W)
    labels: Tensor  # (N,)
    votes: Tensor  # (N, E): each expert's log-chance of the row's label


def train_gate(
    package: ModelPackage,
    mixture: Mixture,
    steps: int,
    seed: int,
    code: Path | None = None,
    stopped: Callable[[], bool] = bool,
) -> Weights:
    """The same arguments give the same gate on one machine."""
    torch.set_num_threads(1)
    experts = ExpertEnsemble(
        load_network(package.folder, package.spec, Runtime(code=code)), mixture
    )
    labels = len(package.spec.labels)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        pool = _make_pool(generator_for(package), experts, labels, steps, stopped)
    gate = _fit_routes(pool) | {TRUST: _trust(pool, labels)}
    return {name: tensor.detach().numpy() for name, tensor in gate.items()}


def _make_pool(
    generator: Generator,
    experts: ExpertEnsemble,
    labels: int,
    steps: int,
    stopped: Callable[[], bool],
) -> SamplePool:
    optimizer, parts = torch.optim.Adam(generator.parameters(), GENERATOR_LR), []
    for step in range(steps):
        wanted = torch.randint(labels, (BATCH,))
        made_up = generator(wanted)
        chances = experts.log_chances(made_up)  # (N, E, K)
        votes = chances[torch.arange(BATCH), :, wanted]
        losses = -(CONSENSUS * votes).logsumexp(1) / CONSENSUS
        disagreement = chances.detach().exp().var(1).sum(1) + 1e-12
        optimizer.zero_grad()
        (losses @ disagreement / disagreement.sum()).backward()
        optimizer.step()
        last = stopped()
        if last or step >= max(int(WARM_UP_SHARE * steps), steps - MAX_POOLED_STEPS):
            parts.append(
                SamplePool(F.normalize(experts.features(made_up), dim=1), wanted, votes.detach())
            )
        if last:
            break
    return SamplePool(*map(torch.cat, zip(*parts, strict=True)))


def _fit_routes(pool: SamplePool) -> Tensors:
    """A linear gate. Each expert's target is its share of the votes for the row's label."""
    centre = pool.features.mean(0)
    spread = pool.features.std(0).mean().clamp(min=1e-6)
    inputs, shares = (pool.features - centre) / spread, pool.votes.softmax(1)
    weight = torch.zeros(shares.shape[1], len(centre), requires_grad=True)
    bias = torch.zeros(shares.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=GATE_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        error = F.cross_entropy(F.linear(inputs, weight, bias), shares)
        (total := error + WEIGHT_DECAY * weight.square().sum()).backward()
        return total

    optimizer.step(loss)
    return {WEIGHT: weight / spread, BIAS: bias - weight @ centre / spread}


def _trust(pool: SamplePool, labels: int) -> Tensor:
    """(E, K): each expert's share of a label's votes, so that few who know it are not outvoted."""
    shares = pool.votes.softmax(1)
    # One even vote stands in for a label that the generator never drew.
    totals = torch.full((labels, shares.shape[1]), 1 / shares.shape[1])
    return F.normalize(totals.index_add(0, pool.labels, shares), p=1, dim=1).T.contiguous()
