"""Three ways from activations back to tokens, as VFLAIR-LLM runs them.

Shapes: T tokens, V vocabulary, K candidates, W width.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from edgefl.audit.activations.findings import INVERSIONS, Excerpt, Leak
from edgefl.audit.activations.inverter import Inverter
from edgefl.audit.activations.matching import Known, Sight, match
from edgefl.methods.split.defences.lexicon import Lexicon

VANILLA_LR, VANILLA_STEPS = 0.01, 100
RELAXED_LR, RELAXED_STEPS, TEMPERATURE = 0.005, 500, 0.05
# A softmax over 30,000 tokens would cost ten times the layers themselves, at each of its steps.
CANDIDATES = 64
BISR_LR, BISR_STEPS = 0.005, 50
# How much BiSR's optimized embedding counts beside its inverter, in nats for a cosine of 1.
TRUSTS = (0.0, 10.0, 30.0, 100.0, 300.0, 1e4)
EXCERPTS, EXCERPT_TOKENS = 3, 40


class TextInversion:
    def __init__(self, lexicon: Lexicon, known: Known) -> None:
        self._lexicon, self._table = lexicon, lexicon.table
        self._spread = self._table.std() / 2  # of a first guess
        self._directions = F.normalize(self._table)
        self._inverter = Inverter(known.activations, known.inputs, self._table)
        blend = self._blend(known.rehearsal)
        self._trust = max(TRUSTS, key=lambda t: self._share(blend(t), known.rehearsal_inputs))

    def leak(self, sight: Sight, ids: Tensor, lengths: Sequence[int], *, control: bool) -> Leak:
        """`ids` (T,) only marks the attacks' answers. `lengths` divides it into rows."""
        guesses = self._guesses(sight)
        blind = self._guesses(sight.shuffled()) if control else {}
        measures = {name: self._share(guess, ids) for name, guess in guesses.items()}
        strongest = max(measures, key=measures.__getitem__)
        rows = zip(ids.split([*lengths]), guesses[strongest].split([*lengths]), strict=True)
        return Leak(
            recovery=measures[strongest],
            measures=measures,
            controls={name: self._share(guess, ids) for name, guess in blind.items()},
            excerpts=[self._excerpt(*row) for row in [*rows][:EXCERPTS]],
        )

    def _guesses(self, sight: Sight) -> dict[str, Tensor]:
        draws = torch.randn(sight.seen.shape, generator=torch.Generator().manual_seed(0))
        start = self._table.mean(0) + self._spread * draws.to(sight.seen.device)
        likeness = self._likeness(match(sight, start, lr=VANILLA_LR, steps=VANILLA_STEPS))
        # With as many candidates as dimensions, a mix of wrong ones would match too.
        count = min(CANDIDATES, len(self._table), 1 + start.shape[1] // 4)
        nearest = likeness.topk(count).indices
        guesses = nearest[:, 0], self._relaxed(sight, nearest), self._blend(sight)(self._trust)
        return dict(zip(INVERSIONS, guesses, strict=True))

    def _relaxed(self, sight: Sight, candidates: Tensor) -> Tensor:
        embeddings = self._table[candidates]  # (T, K, W)

        def mixed(logits: Tensor) -> Tensor:
            return ((logits / TEMPERATURE).softmax(1)[:, None] @ embeddings)[:, 0]

        even = embeddings.new_zeros(candidates.shape)
        logits = match(sight, even, lr=RELAXED_LR, steps=RELAXED_STEPS, inputs=mixed)
        return candidates.gather(1, logits.argmax(1, keepdim=True))[:, 0]

    def _blend(self, sight: Sight) -> Callable[[float], Tensor]:
        """BiSR's guess at each trust. Optimizing mends a clean guess, and spoils a noisy one."""
        odds = self._inverter.log_odds(sight.seen)
        start = self._table[odds.argmax(1)]
        likeness = self._likeness(match(sight, start, lr=BISR_LR, steps=BISR_STEPS))
        odds.masked_fill_(self._lexicon.special, -torch.inf)  # their places are no secret
        return lambda trust: odds.add(likeness, alpha=trust).argmax(1)

    def _likeness(self, embeddings: Tensor) -> Tensor:
        """(T, W) -> (T, V)."""
        return F.normalize(embeddings) @ self._directions.T

    def _share(self, guess: Tensor, ids: Tensor) -> float:
        """Named exactly and in their place. Separators and the like are no secret."""
        words = ~self._lexicon.special[ids]
        return int((guess == ids)[words].sum()) / max(1, int(words.sum()))

    def _excerpt(self, ids: Tensor, guess: Tensor) -> Excerpt:
        words = torch.nonzero(~self._lexicon.special[ids])[:EXCERPT_TOKENS, 0]
        return Excerpt(*(self._lexicon.text(each[words]) for each in (ids, guess)))
