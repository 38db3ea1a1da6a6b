"""Picks the rows that are attacked, and those that the attacker learns from."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgefl.audit.activations.inversion import AuxiliaryData, Observation
from edgefl_models.examples import Examples, Indexes
from edgefl_models.tasks.heads.base import Network, Tensors

ATTACKED_TOKENS = 96, 600  # at least and at most
KNOWN_TOKENS = 40  # for each one that is attacked
TOKENS_AT_ONCE = 2048
MIN_ROWS = 2
MIN_NUMERIC_ROWS = 32
NUMERIC_TOKENS = 4  # at least, in a row or a window


class Sampler(NamedTuple):
    """A choice of rows. A `seed` always gives the same, so all defences face the same text."""

    network: Network
    tokens: int
    seed: int

    def attacked(self, examples: Examples) -> Tensors:
        order = self._order(examples)
        return self._take(examples, order[: self._rows_for(self.tokens, examples)])

    def rows(self, examples: Examples, count: int) -> Tensors:
        return self._take(examples, self._order(examples)[:count])

    def known(
        self, examples: Examples, send: Callable[[Tensors], tuple[Observation, Tensor]]
    ) -> AuxiliaryData:
        """`send` gives what is seen of a batch, and its inputs. Few rows are sent many times."""
        order = self._order(examples)
        apart = max(1, min(len(order) // 4, self._rows_for(self.tokens // 2, examples)))
        held_out = send(self._take(examples, order[:apart]))
        sent = [
            send(batch) for batch in self._batches(examples, order[min(apart, len(order) - 1) :])
        ]
        activations = torch.cat([observed.seen for observed, _ in sent])
        return AuxiliaryData(activations, torch.cat([inputs for _, inputs in sent]), *held_out)

    def _batches(self, examples: Examples, rows: Indexes) -> Iterator[Tensors]:
        count = min(self._rows_for(KNOWN_TOKENS * self.tokens, examples), 8 * len(rows))
        size, rows = self._rows_for(TOKENS_AT_ONCE, examples), np.resize(rows, count)
        return (self._take(examples, rows[at : at + size]) for at in range(0, count, size))

    def _rows_for(self, tokens: int, examples: Examples) -> int:
        some = self.rows(examples, 64)
        if "mask" not in some:
            return max(MIN_NUMERIC_ROWS, tokens // NUMERIC_TOKENS)
        return max(MIN_ROWS, round(tokens / some["mask"].sum(1).float().mean().item()))

    def _order(self, examples: Examples) -> Indexes:
        return np.random.default_rng(self.seed).permutation(len(examples))

    def _take(self, examples: Examples, rows: Indexes) -> Tensors:
        """As training takes them."""
        return self.network.tensors(examples.take(rows, np.random.default_rng(self.seed)))
