"""What the defences that swap tokens share. Shapes: N tokens, K candidates for each."""

import math
from functools import cached_property

import torch
from torch import Tensor

from edgefl.methods.split.defences.base import Defence
from edgefl.methods.split.defences.lexicon import Lexicon
from edgefl_models.training.system_random import uniform

TOKENS_AT_ONCE = 64
# Measuring a token against the whole vocabulary is slow, so it yields many draws, each used once.
DRAWS_AT_ONCE = 64
BATCHES_ON_ONE_TABLE = 64
HALVINGS = 16
LOG_EPSILON_RANGE = (-7.0, 9.0)


class Replacement(Defence):
    """The strength is the share of the vocabulary's tokens that a draw changes.

    It sets the mechanism's epsilon, whose own scale differs from model to model.
    """

    def __init__(self, strength: float, lexicon: Lexicon) -> None:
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
