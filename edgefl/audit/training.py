"""Runs a job's rounds in this process, and keeps what the gateway saw in the first.

Trainer, codecs and aggregation are the fleet's own. Seals and masks are left out, as they change
nothing in what the gateway ends up with.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

from edgefl.codecs import PayloadError
from edgefl.job import Job
from edgefl.methods import method_of
from edgefl.rounds.device_state import Train
from edgefl.rounds.open_round import Opening
from edgefl.rounds.plain_round import PlainRound
from edgefl.rounds.roster import Remembered, Roster
from edgefl.seeds import derive_seed
from edgefl.training.local import ledger_in_memory, train_round, training_examples
from edgefl.wire.messages import Call, Version
from edgefl_models.errors import EdgeflError
from edgefl_models.examples import Batch, Examples, Indexes
from edgefl_models.training.trainer import Trainer
from edgefl_models.weights import Weights, weights_sha256

MAX_WATCHED = 10


class Watched(NamedTuple):
    """An attacked device: its batches in round 1, and the gateway's closest look at its update."""

    name: str
    batches: list[Batch]
    view: Callable[[], Weights]


class AuditedRun(NamedTuple):
    """A finished run: its first and last weights, and the devices that the gateway watched."""

    trainer: Trainer
    first: Weights
    released: Weights
    watched: list[Watched]


class LocalFleet:
    """A job's gateway and devices, in this process."""

    def __init__(self, job: Job, trainer: Trainer, files: Mapping[str, Path]) -> None:
        self._job, self._trainer, package = job, trainer, trainer.package
        self._strategy = method_of(job).strategy(package)
        loaded = {name: training_examples(job, package, file) for name, file in files.items()}
        self._examples = {name: examples for name, examples in loaded.items() if examples}
        if not self._examples:
            raise EdgeflError("No device has a usable example. Check the data against the job.")
        self._ledgers = {name: ledger_in_memory(job) for name in self._examples}
        self._residuals: dict[str, Weights] = {name: {} for name in self._examples}
        members = {name: Remembered(len(each), True) for name, each in self._examples.items()}
        self._roster = Roster(members, 0.0, Random(0))

    def run(self, on_round: Callable[[int], None]) -> AuditedRun:
        job, strategy = self._job, self._strategy
        weights = first = strategy.first_weights()
        memory: Weights = {}
        notes: dict[str, float] = {}
        for done in range(job.rounds):
            call = Call(Version(done, weights_sha256(weights)), strategy.up.plan(weights, done + 1))
            current = PlainRound(Opening(job, strategy, call, notes, self._roster, 0.0))
            try:
                seen = list(self._collect(current, weights))
                mean = current.mean()
                step, memory = strategy.gateway.step(dict(mean), memory, call.plan)
            except PayloadError as error:
                raise EdgeflError(f"Training diverged: {error}. Lower train.lr.") from error
            if done == 0:
                watched = _hidden_in(mean, seen) if job.privacy.secure_sum else seen
            weights, notes = strategy.apply(weights, step), current.notes()
            on_round(done + 1)
        return AuditedRun(self._trainer, first, weights, watched)

    def _collect(self, current: PlainRound, weights: Weights) -> Iterator[Watched]:
        job, strategy, done = self._job, self._strategy, current.number - 1
        for place, name in enumerate(sorted(current.choose(set(self._examples), 0.0))):
            examples, batches = recorded(self._examples[name])
            ledger, seed = self._ledgers[name], derive_seed(job.seed, name, current.number)
            first = strategy.device.model(weights, self._residuals[name])
            trained, loss = train_round(
                job, self._trainer, first, examples, ledger, done=done, seed=seed
            )
            order = Train(current.call, weights, self._residuals[name])
            rows = ledger.records if ledger else len(examples)
            update, self._residuals[name] = order.contribution(strategy, trained, rows, loss)
            current.hold(name, update)
            if done == 0 and place < MAX_WATCHED:
                yield Watched(name, batches, functools.partial(strategy.up.decode, update.payload))


def _hidden_in(total: Weights, watched: list[Watched]) -> list[Watched]:
    return [device._replace(view=lambda: total) for device in watched]


def recorded(examples: Examples) -> tuple[Examples, list[Batch]]:
    """The same examples, and a list that gets each batch taken from them."""
    batches: list[Batch] = []

    def take(indexes: Indexes, random: np.random.Generator | None) -> Batch:
        if batch := examples.take(indexes, random):
            batches.append(batch)
        return batch

    return dataclasses.replace(examples, take=take), batches
