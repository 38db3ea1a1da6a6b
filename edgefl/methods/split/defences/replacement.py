"""The defences that replace tokens. Shapes: N tokens, K candidates for each."""

import math
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from edgefl.methods.split.defences.base import Defence
from edgefl.methods.split.defences.lexicon import TokenEmbeddings
from edgefl_models.training.system_random import uniform

TOKENS_AT_ONCE = 64
# Measuring a token against the whole vocabulary is slow, so it yields many draws, each used once.
DRAWS_AT_ONCE = 64
BATCHES_ON_ONE_TABLE = 64
HALVINGS = 16
LOG_EPSILON_RANGE = (-7.0, 9.0)
NEIGHBOURS = 20  # for CusText
LONGEST_LIST = 1000  # for RanText


class Replacement(Defence):
    """Random token replacement. The strength is the share of the vocabulary that it changes.

    It sets the mechanism's epsilon, whose own scale differs from model to model.
    """

    def __init__(self, strength: float, lexicon: TokenEmbeddings) -> None:
        super().__init__(strength, lexicon)
        self._drawn: dict[int, list[int]] = {}
        self._batches = 0

    def candidates(self, distances: Tensor) -> tuple[Tensor, Tensor]:
        """From the distances (N, V) to all tokens: the candidates' distances and ids (N, K)."""
        raise NotImplementedError

    def chances(self, distances: Tensor, epsilon: float) -> Tensor:
        """(N, K) -> (N, K), each row summing to 1."""
        raise NotImplementedError

    def tokens(self, ids: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            self._follow_training()
        is_word = ~self.lexicon.special[ids]
        words, counts = ids[is_word].unique(return_counts=True)
        wanted = zip(words.tolist(), counts.tolist(), strict=True)
        short = [word for word, count in wanted if len(self._drawn.get(word, ())) < count]
        for first in range(0, len(short), TOKENS_AT_ONCE):
            some = ids.new_tensor(short[first : first + TOKENS_AT_ONCE])
            self._draw(some, max(DRAWS_AT_ONCE, int(counts.max())))
        swapped = [self._drawn[word].pop() for word in ids[is_word].tolist()]
        return ids.masked_scatter(is_word, ids.new_tensor(swapped))

    @cached_property
    def epsilon(self) -> float:
        words = self.lexicon.words
        sample = words[:: max(1, len(words) // TOKENS_AT_ONCE)]
        distances, ids = self.candidates(self.lexicon.distances(sample))
        low, high = LOG_EPSILON_RANGE
        for _ in range(HALVINGS):
            middle = (low + high) / 2
            stays = self.chances(distances, math.exp(middle))[ids == sample[:, None]]
            changed = 1 - stays.sum() / len(sample)
            low, high = (middle, high) if changed > self.strength else (low, middle)
        return math.exp(low)

    def _follow_training(self) -> None:
        """Trained embeddings move, and a token's neighbours with them."""
        self._batches += 1
        if self._batches % BATCHES_ON_ONE_TABLE == 0 and self.lexicon.moves:
            self.lexicon, self._drawn = self.lexicon.renewed(), {}
            vars(self).pop("epsilon", None)

    def _draw(self, words: Tensor, count: int) -> None:
        distances, ids = self.candidates(self.lexicon.distances(words))
        totals = self.chances(distances, self.epsilon).cumsum(1, dtype=torch.float64)
        draws = torch.from_numpy(uniform(len(words) * count)).to(totals).view(-1, count)
        places = torch.searchsorted(totals, draws * totals[:, -1:], right=True)
        self._drawn.update(zip(words.tolist(), ids.gather(1, places).tolist(), strict=True))

    def nearest(self, distances: Tensor, limit: int) -> tuple[Tensor, Tensor]:
        return distances.topk(min(limit, len(self.lexicon.words)), largest=False)


class SanText(Replacement):
    """SanText (Yue et al., 2021): any token may replace a token, a near one more likely."""

    def candidates(self, distances: Tensor) -> tuple[Tensor, Tensor]:
        ids = torch.arange(distances.shape[1], device=distances.device)
        return distances, ids.expand_as(distances)

    def chances(self, distances: Tensor, epsilon: float) -> Tensor:
        return (-epsilon / 2 * distances).softmax(1)


class CusText(Replacement):
    """CusText (Chen et al., 2023): one of a token's few nearest neighbours replaces it."""

    def candidates(self, distances: Tensor) -> tuple[Tensor, Tensor]:
        return self.nearest(distances, NEIGHBOURS)

    def chances(self, distances: Tensor, epsilon: float) -> Tensor:
        likeness = 1 - distances / distances[:, -1:].clamp(min=1e-12)
        return (epsilon / 2 * likeness).softmax(1)


class RanText(Replacement):
    """RanText (Tong et al., 2023): one within a random distance of a token replaces it."""

    def candidates(self, distances: Tensor) -> tuple[Tensor, Tensor]:
        return self.nearest(distances, LONGEST_LIST)

    def chances(self, distances: Tensor, epsilon: float) -> Tensor:
        """Summed over the lists that a radius, the size of a Laplace draw, can make."""
        relative = distances / distances[:, -1:].clamp(min=1e-12)
        reaches = (-epsilon * relative).exp()  # the chance that the list has this candidate
        ends_here = reaches - F.pad(reaches[:, 1:], (0, 1))
        weights = (-epsilon / 2 * relative).exp()
        return weights * (ends_here / weights.cumsum(1)).flip(1).cumsum(1).flip(1)
