"""Feed-forward layers: plain, gated, or a mixture of gated experts."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgefl_models.pretrained.layout import Layout
from edgefl_models.pretrained.matrices import Holding, Matrix

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
}


class FeedForward(nn.Module):
    def __init__(self, layout: Layout, holding: Holding) -> None:
        super().__init__()
        self.layout = layout
        widened = layout.inner_width * (2 if layout.gated else 1)
        self.up = Matrix(layout.width, widened, holding, bias=layout.biases)
        self.down = Matrix(layout.inner_width, layout.width, holding, bias=layout.biases)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self._activate(self.up(x)))

    def _activate(self, x: Tensor) -> Tensor:
        activation = ACTIVATIONS[self.layout.activation]
        if not self.layout.gated:
            return activation(x)
        gate, value = x.split([self.layout.inner_width] * 2, dim=1)
        return activation(gate) * value


class Mixture(nn.Module):
    """Computes only the experts that each token chose."""

    def __init__(self, layout: Layout, holding: Holding) -> None:
        super().__init__()
        self.top_k, self.runtime = layout.top_k, holding.runtime
        self.router = Matrix(layout.width, layout.experts, holding, least_bits=32)
        self.experts = nn.ModuleList(FeedForward(layout, holding) for _ in range(layout.experts))
        self.counts = [0] * layout.experts

    def forward(self, x: Tensor) -> Tensor:
        scores, chosen = self.router(x).topk(self.top_k, dim=1)
        gates, chosen = scores.softmax(1).flatten(), chosen.flatten()
        result = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            slots = (chosen == index).nonzero()[:, 0]
            if not self.runtime.exporting:
                self.counts[index] += len(slots)
                if len(slots) == 0:
                    continue
            tokens = torch.div(slots, self.top_k, rounding_mode="trunc")
            y = expert(x.index_select(0, tokens)) * gates.index_select(0, slots).unsqueeze(1)
            result = result.scatter_add(0, tokens.unsqueeze(1).expand_as(y), y)
        return result

    def take_counts(self) -> list[int]:
        counts, self.counts = self.counts, [0] * len(self.counts)
        return counts
