"""TextObfuscator (Zhou et al., 2023): like words learn like activations, which noise then mixes."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from edgefl.methods.split.defences.base import Defence, spread
from edgefl.methods.split.defences.laplace import noised

PROTOTYPES = 100
CLOSE_WEIGHT, AWAY_WEIGHT = 0.5, 0.1


class TextObfuscator(Defence):
    """Clustering losses and noise. The strength scales both, and is noise over signal."""

    def send(self, hidden: Tensor, ids: Tensor | None) -> Tensor:
        if hidden.requires_grad and ids is not None:
            clusters = (self.lexicon.look_up(ids) @ self._centres.T).argmax(1)
            members = F.one_hot(clusters.unique(return_inverse=True)[1]).to(hidden)  # (T, clusters)
            scaled = hidden / spread(hidden)
            prototypes = members.T @ scaled / members.sum(0)[:, None]
            close = (scaled - members @ prototypes).square().mean()
            away = F.normalize(prototypes).mean(0).square().sum()  # their mean cosine
            self._penalty = self.strength * (CLOSE_WEIGHT * close + AWAY_WEIGHT * away)
        return noised(hidden, self.strength)

    @cached_property
    def _centres(self) -> Tensor:
        """Tokens spread over the vocabulary, so that all devices cluster alike without a word."""
        words = self.lexicon.words
        places = torch.linspace(0, len(words) - 1, PROTOTYPES).long()
        centres = self.lexicon.look_up(words[places])
        return F.normalize(centres - centres.mean(0))
