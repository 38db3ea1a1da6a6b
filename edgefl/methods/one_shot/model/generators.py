"""Networks that make up an input for a chosen label. Shapes: B rows, L tokens, V vocabulary."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgefl_models.heads.base import Tensors
from edgefl_models.modalities import modality_of
from edgefl_models.package import ModelPackage
from edgefl_models.spec import ModelSpec

NOISE = 32
HIDDEN = 128
TOKENS = 8  # in each made-up text


class Generator(nn.Module):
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
    """Each column gets the centre and the spread that the job's scaling records."""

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
    """Soft tokens: each is one real token on the way forward, and a softmax on the way back."""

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
