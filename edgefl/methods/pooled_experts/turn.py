"""A device's steps in one round. A step that loses a host is taken again without it."""

import logging
from collections import Counter
from collections.abc import Callable

from edgefl.methods.pooled_experts.asking import Unanswered
from edgefl.methods.pooled_experts.records import Pool
from edgefl.methods.pooled_experts.remote import RemoteExperts
from edgefl.wire.tensors import NotFinite
from edgefl_models.errors import EdgeflError
from edgefl_models.examples import Examples
from edgefl_models.training.local_update import LocalRound, LocalUpdate
from edgefl_models.training.trainer import Trained, Trainer
from edgefl_models.weights import Weights

log = logging.getLogger(__name__)

# A host that restarts or refuses is asked again. One that is silent has had its time.
MAX_FAILURES = 3


class Overtaken(Exception):
    """The gateway has given the turn to another device, and the hosts have followed."""


class _OutOfTime(Exception):
    def __init__(self, weights: Weights) -> None:
        self.weights = weights


class Turn(LocalUpdate):
    """One device's local steps with the pool's experts.

    `pool` gives the gateway's newest word. Once `overdue`, the turn takes no further step.
    """

    def __init__(
        self,
        name: str,
        round_number: int,
        experts: RemoteExperts,
        pool: Callable[[], Pool],
        overdue: Callable[[], bool],
    ) -> None:
        self.silent: set[str] = set()
        self.losses: list[float] = []
        self._name, self._round, self._experts = name, round_number, experts
        self._pool, self._overdue = pool, overdue
        self._failures: Counter[str] = Counter()
        self._begun = False

    def take(
        self, trainer: Trainer, backbone: Weights, examples: Examples, seed: int, progress: float
    ) -> Trained:
        try:
            return trainer.train(
                backbone, examples, seed=seed, progress=progress, local_update=self
            )
        except _OutOfTime as cut:
            log.warning("round.deadline_s ends this turn after %d steps", len(self.losses))
            return Trained(cut.weights, sum(self.losses) / len(self.losses))
        except NotFinite as error:
            raise EdgeflError(f"Training diverged: {error}. Lower train.lr.") from error

    def gradient(self, local: LocalRound) -> float:
        if self.losses and self._overdue():
            raise _OutOfTime(self.result(local))
        batch = next(local.batches)
        while True:
            try:
                self._follow_pool()
                self.losses.append(local.backward(batch))
                break
            except Unanswered as failed:
                # No host has applied any of this attempt, and the next `begin` drops it.
                local.network.zero_grad()
                self._note(failed)
        try:
            self._experts.apply()
        except Unanswered as failed:
            self._note(failed)  # the others have stepped, so the step stands
        return self.losses[-1]

    def result(self, local: LocalRound) -> Weights:
        """With Adam's state: nothing is averaged between turns, so it stays valid."""
        return local.optimizer.state()

    def _follow_pool(self) -> None:
        pool = self._pool()
        given_up = {name for name, count in self._failures.items() if count >= MAX_FAILURES}
        hosts = (pool.hosts & (pool.present | {self._name})) - self.silent - given_up
        if not self._begun or hosts != self._experts.hosts:
            self._experts.begin(self._round, hosts)
            self._begun = True

    def _note(self, failed: Unanswered) -> None:
        log.warning("a host failed in step %d (%s)", len(self.losses) + 1, failed)
        if self._pool().turn != self._name:
            raise Overtaken from failed
        self.silent |= failed.silent
        self._failures.update(failed.reasons.keys())
        self._begun = False
