"""Networks that make up an input for a chosen label, and the experts that judge it.

Shapes: B rows, L tokens, V vocabulary, E experts, K labels.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from edgefl.methods.one_shot.model.reference import load_trunk
from edgefl_models.architectures.pretrained.backbone import PretrainedBackbone
from edgefl_models.mixture_layout import Mixture
from edgefl_models.modalities import modality_of
from edgefl_models.package import ModelPackage
from edgefl_models.spec import ModelSpec
from edgefl_models.tasks.heads.base import Network, Tensors

NOISE = 32
HIDDEN = 128
TOKENS = 8  # in each made-up text
EMBEDDING = "backbone.embedding"


class Generator(nn.Module):
    """A conditional generator: a small network from noise and a label to raw outputs."""

    def __init__(self, spec: ModelSpec, outputs: int) -> None:
        super().__init__()
        self.labels = nn.Embedding(len(spec.labels), NOISE)
        self.body = nn.Sequential(
            nn.Linear(2 * NOISE, HIDDEN),
            nn.BatchNorm1d(HIDDEN),
            nn.LeakyReLU(0.2),
            nn.Linear(HIDDEN, outputs),
        )

    def draw(self, labels: Tensor) -> Tensor:
        noise = torch.randn(len(labels), NOISE, device=labels.device)
        return self.body(torch.cat([noise, self.labels(labels)], 1))


class NumberGenerator(Generator):
    """A generator of values, with the centre and the spread that the job's scaling records."""

    def __init__(self, spec: ModelSpec) -> None:
        self.shape = modality_of(spec).shape
        super().__init__(spec, math.prod(self.shape))
        assert spec.input_scaling
        self.scaling = spec.input_scaling

    def forward(self, labels: Tensor) -> Tensors:
        values = self.draw(labels).view(-1, self.shape[-1])
        values = F.batch_norm(values, None, None, training=True).view(-1, *self.shape)
        centre, spread = map(values.new_tensor, (self.scaling.centre, self.scaling.spread))
        return {"values": values * spread + centre}


class TextGenerator(Generator):
    """A generator of texts. Each token is real on the way forward, and soft on the way back."""

    def __init__(self, package: ModelPackage) -> None:
        spec = package.spec
        # Texts of a known word show where the tokenizer puts its own marks, and where words go.
        frame = package.task.encoder.batch(*[["a " * TOKENS]] * len(spec.inputs))
        ids = torch.from_numpy(frame["ids"][0])
        free = ids == ids.mode().values
        super().__init__(spec, int(free.sum()) * NOISE)
        self.words = nn.Linear(NOISE, spec.tokens.size)
        self.frame = {name: torch.from_numpy(array) for name, array in frame.items()}
        self.free = free.nonzero()[:, 0]

    def forward(self, labels: Tensor) -> Tensors:
        batch = {n: t.to(labels.device).expand(len(labels), -1) for n, t in self.frame.items()}
        scores = self.words(self.draw(labels).view(len(labels), -1, NOISE))
        tokens = F.one_hot(batch["ids"], scores.shape[-1]).float()  # (B, L, V)
        tokens[:, self.free] = F.gumbel_softmax(scores, hard=True)
        return {**batch, "ids": tokens.argmax(-1), "tokens": tokens}


def generator_for(package: ModelPackage) -> Generator:
    text = package.modality.reads_tokens
    return TextGenerator(package) if text else NumberGenerator(package.spec)


class _GivenRows(nn.Module):
    """Stands in for a pretrained model's embedding."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.rows = rows

    def look_up(self, ids: Tensor) -> Tensor:
        return self.rows[ids]


class ExpertEnsemble:
    """A mixture's frozen experts, as the critics of a generator.

    A batch of text holds `tokens`, (B, L, V), whose product with an embedding is the input.
    """

    def __init__(self, network: Network, mixture: Mixture) -> None:
        self.width = network.backbone.width
        self._network = load_trunk(network, mixture.trunk).requires_grad_(False)
        self._experts = [
            {name: torch.from_numpy(tensor) for name, tensor in mixture.expert(index).items()}
            for index in range(mixture.size)
        ]
        self._frozen_table: Tensor | None = None
        if isinstance(backbone := network.backbone, PretrainedBackbone):
            self._frozen_table = backbone.tokens.look_up(torch.arange(backbone.tokens.shape[0]))

    @torch.no_grad()
    def features(self, batch: Tensors) -> Tensor:
        return self._network.features(batch)

    def log_chances(self, batch: Tensors) -> Tensor:
        """(B, E, K)."""
        ask = self._ask_of_text if "tokens" in batch else self._ask
        return torch.stack(ask(batch), 1).log_softmax(2)

    def _ask(self, batch: Tensors) -> list[Tensor]:
        return [functional_call(self._network, expert, (batch,)) for expert in self._experts]

    def _ask_of_text(self, batch: Tensors) -> list[Tensor]:
        """Each position gets a row of its own in a table that takes the embedding's place."""
        network, tokens = self._network, batch["tokens"].flatten(0, 1)
        batch = {**batch, "ids": torch.arange(len(tokens)).view_as(batch["ids"])}
        if self._frozen_table is None:
            return [
                functional_call(network, expert | {EMBEDDING: tokens @ expert[EMBEDDING]}, (batch,))
                for expert in self._experts
            ]
        own = network.backbone.tokens
        network.backbone.tokens = _GivenRows(tokens @ self._frozen_table)
        try:
            return self._ask(batch)
        finally:
            network.backbone.tokens = own
