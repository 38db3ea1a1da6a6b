"""A model's tokens and their embeddings. Shapes: V vocabulary, W width."""

from functools import cached_property

import torch
from torch import Tensor

from edgefl_models.package import ModelPackage
from edgefl_models.tasks.heads.base import Network

ROWS_AT_ONCE = 4096


class TokenEmbeddings:
    """A model's token embeddings, with the distances between them."""

    def __init__(self, package: ModelPackage, network: Network) -> None:
        self._package, self._network = package, network
        self.moves = not package.adapters and package.spec.train.only != "head"  # in training

    @torch.no_grad()
    def look_up(self, ids: Tensor) -> Tensor:
        return self._network.backbone.embed(ids)

    def text(self, ids: Tensor) -> str:
        return self._package.task.encoder.decode(ids.tolist())

    def renewed(self) -> "TokenEmbeddings":
        return TokenEmbeddings(self._package, self._network)

    @cached_property
    def table(self) -> Tensor:
        """(V, W), as it was when first asked for."""
        ids = torch.arange(len(self.special), device=self.special.device)
        return torch.cat([self.look_up(part) for part in ids.split(ROWS_AT_ONCE)])

    @cached_property
    def special(self) -> Tensor:
        """(V,): true for padding, separators and the like, and for rows that no text can reach."""
        tokenizer, vocabulary = self._package.task.encoder.tokenizer, self._package.spec.tokens
        added = tokenizer.get_added_tokens_decoder()
        special = torch.arange(vocabulary.size) >= tokenizer.get_vocab_size()
        special[[vocabulary.pad, *(number for number in added if added[number].special)]] = True
        return special.to(self._network.runtime.device)

    @cached_property
    def words(self) -> Tensor:
        """The ids of the tokens that are not special."""
        return (~self.special).nonzero()[:, 0]

    @cached_property
    def _squares(self) -> Tensor:
        return self.table.square().sum(1)

    def distances(self, ids: Tensor) -> Tensor:
        """(N,) -> (N, V). A special token is infinitely far."""
        squares = torch.addmm(self._squares, self.table[ids], self.table.T, alpha=-2)
        distances = squares.add_(self._squares[ids, None]).clamp_(min=0).sqrt_()
        return distances.scatter_(1, ids[:, None], 0.0).masked_fill_(self.special, torch.inf)
