"""Three ways from activations back to tokens, as VFLAIR-LLM runs them.

Shapes: T tokens, N known tokens, U distinct ones, V vocabulary, K candidates, W width.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from edgefl.audit.activations.findings import INVERSIONS, Excerpt, Leak
from edgefl.audit.activations.inversion import AuxiliaryData, Observation, match, ridge
from edgefl.methods.split.defences.lexicon import TokenEmbeddings

RIDGE = 0.01
OCCURRENCES_TO_TRUST = 3.0  # a token's own mean as much as what its embedding predicts
UNSEEN_SHARE = 0.1  # of the prior

VANILLA_LR, VANILLA_STEPS = 0.01, 100
RELAXED_LR, RELAXED_STEPS, TEMPERATURE = 0.005, 500, 0.05
# A softmax over 30,000 tokens would cost ten times the layers themselves, at each of its steps.
CANDIDATES = 64
BISR_LR, BISR_STEPS = 0.005, 50
# How much BiSR's optimized embedding counts beside its inverter, in nats for a cosine of 1.
TRUSTS = (0.0, 10.0, 30.0, 100.0, 300.0, 1e4)
EXCERPTS, EXCERPT_TOKENS = 3, 40


class Inverter:
    """A classifier from one activation to its token, by linear discriminant analysis.

    It learns from the attacker's text, which has passed through the defence, so the covariance
    holds that defence's noise. A token that it never saw gets its mean from its embedding.
    """

    def __init__(self, activations: Tensor, ids: Tensor, table: Tensor) -> None:
        """(N, W), (N,) and (V, W)."""
        known, places, counts = ids.unique(return_inverse=True, return_counts=True)
        activations = F.normalize(activations)  # a defence may send some tokens faintly
        self._centre = activations.mean(0)
        x, presences = activations - self._centre, counts[:, None].float()
        sums = x.new_zeros(len(known), x.shape[1]).index_add_(0, places, x)  # (U, W)
        table, weights = table - table[ids].mean(0), presences**0.25
        mapping = ridge(weights * table[known], weights * sums / presences, RIDGE)
        sums += OCCURRENCES_TO_TRUST * table[known] @ mapping
        totals = presences + OCCURRENCES_TO_TRUST
        errors = x - (sums[places] - x) / (totals[places] - 1)  # each left out of its own mean
        variances, axes = torch.linalg.eigh(errors.T @ errors / len(errors))
        self._whiten = axes / (variances.clamp(min=0) + RIDGE * variances.mean() + 1e-12).sqrt()
        self._means = table @ (mapping @ self._whiten)
        self._means[known] = sums / totals @ self._whiten
        prior = x.new_full((len(table),), UNSEEN_SHARE / len(table))
        prior[known] += (1 - UNSEEN_SHARE) * counts / len(ids)
        self._bias = prior.log() - self._means.square().sum(1) / 2

    def log_odds(self, activations: Tensor) -> Tensor:
        """(T, W) -> (T, V)."""
        whitened = (F.normalize(activations) - self._centre) @ self._whiten
        return torch.addmm(self._bias, whitened, self._means.T)


class TextInversion:
    """Attacks that recover tokens: vanilla inversion, relaxed inversion and BiSR."""

    def __init__(self, lexicon: TokenEmbeddings, known: AuxiliaryData) -> None:
        self._lexicon, self._table = lexicon, lexicon.table
        self._spread = self._table.std() / 2  # of a first guess
        self._directions = F.normalize(self._table)
        self._inverter = Inverter(known.activations, known.inputs, self._table)
        blend = self._blend(known.held_out)
        self._trust = max(TRUSTS, key=lambda t: self._share(blend(t), known.held_out_inputs))

    def leak(
        self, observed: Observation, ids: Tensor, lengths: Sequence[int], *, control: bool
    ) -> Leak:
        """`ids` (T,) only marks the attacks' answers. `lengths` divides it into rows."""
        guesses = self._guesses(observed)
        blind = self._guesses(observed.shuffled()) if control else {}
        measures = {name: self._share(guess, ids) for name, guess in guesses.items()}
        strongest = max(measures, key=measures.__getitem__)
        rows = zip(ids.split([*lengths]), guesses[strongest].split([*lengths]), strict=True)
        return Leak(
            recovery=measures[strongest],
            measures=measures,
            controls={name: self._share(guess, ids) for name, guess in blind.items()},
            excerpts=[self._excerpt(*row) for row in [*rows][:EXCERPTS]],
        )

    def _guesses(self, observed: Observation) -> dict[str, Tensor]:
        draws = torch.randn(observed.seen.shape, generator=torch.Generator().manual_seed(0))
        start = self._table.mean(0) + self._spread * draws.to(observed.seen.device)
        likeness = self._likeness(match(observed, start, lr=VANILLA_LR, steps=VANILLA_STEPS))
        # With as many candidates as dimensions, a mix of wrong ones would match too.
        count = min(CANDIDATES, len(self._table), 1 + start.shape[1] // 4)
        nearest = likeness.topk(count).indices
        guesses = (
            nearest[:, 0],
            self._relaxed(observed, nearest),
            self._blend(observed)(self._trust),
        )
        return dict(zip(INVERSIONS, guesses, strict=True))

    def _relaxed(self, observed: Observation, candidates: Tensor) -> Tensor:
        embeddings = self._table[candidates]  # (T, K, W)

        def mixed(logits: Tensor) -> Tensor:
            return ((logits / TEMPERATURE).softmax(1)[:, None] @ embeddings)[:, 0]

        even = embeddings.new_zeros(candidates.shape)
        logits = match(observed, even, lr=RELAXED_LR, steps=RELAXED_STEPS, inputs=mixed)
        return candidates.gather(1, logits.argmax(1, keepdim=True))[:, 0]

    def _blend(self, observed: Observation) -> Callable[[float], Tensor]:
        """BiSR's guess at each trust. Optimizing mends a clean guess, and spoils a noisy one."""
        odds = self._inverter.log_odds(observed.seen)
        start = self._table[odds.argmax(1)]
        likeness = self._likeness(match(observed, start, lr=BISR_LR, steps=BISR_STEPS))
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
