"""Trains a split model under one defence, scores it, and attacks what its gateway gets."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgefl.audit.activations.findings import (
    BATCH_LABELS,
    NORM_SCORING,
    DefenceTrial,
    Effort,
    Leak,
    Setting,
)
from edgefl.audit.activations.inversion import NumberInversion, Observation, shuffled
from edgefl.audit.activations.label_inference import GradientMatch, norm_scoring
from edgefl.audit.activations.samples import Sampler
from edgefl.audit.activations.text_inversion import TextInversion
from edgefl.audit.ranking import NotMeasured
from edgefl.audit.rows import Rows
from edgefl.audit.training import recorded
from edgefl.job import Job
from edgefl.methods.split.defences import make_defence
from edgefl.methods.split.defences.catalogue import NONE
from edgefl.methods.split.defences.lexicon import TokenEmbeddings
from edgefl.methods.split.model.guard import Guard
from edgefl.methods.split.model.joined import InProcessSplit
from edgefl.methods.split.model.remote_part import Remote
from edgefl.methods.split.settings import SplitSettings
from edgefl.seeds import derive_seed
from edgefl.wire.tensors import Matrix, NotFinite, decode_matrix, encode_matrix
from edgefl_models.errors import EdgeflError
from edgefl_models.examples import Indexes
from edgefl_models.package import ModelPackage, load_examples
from edgefl_models.scores import Score
from edgefl_models.tasks.heads.base import Tensors
from edgefl_models.tasks.heads.pooled import scaled
from edgefl_models.weights import Weights

LABELLED_ROWS = 128
MIN_STEPS_A_ROUND = 16  # as Adam starts afresh in each


class Tap:
    """A stand-in for the network that keeps what reaches the gateway in the last pass."""

    answer: Tensor
    gradient: Tensor
    labels: Tensors

    def __init__(self, remote: Remote, carry: Callable[[Matrix], Matrix]) -> None:
        self._remote, self._carry = remote, carry
        self.norms: list[Tensor] = []  # for each pass, of each row's gradient

    def carried(self, x: Tensor) -> Tensor:
        return torch.from_numpy(self._carry(x.detach().cpu().numpy())).to(x.device)

    def forward(self, x: Tensor, mask: Tensor, share: float) -> Tensor:
        self._mask = mask
        self.answer = self.carried(self._remote.forward(self.carried(x), mask, share))
        return self.answer.clone()

    def backward(self, dy: Tensor) -> Tensor:
        self.gradient = self.carried(dy)
        by_row = self.gradient.new_zeros(len(self._mask), dy.shape[1])
        self.norms.append(
            by_row.index_add_(0, self._mask.nonzero()[:, 0], self.gradient).norm(dim=1)
        )
        return self.carried(self._remote.backward(self.gradient))

    def finish(
        self, x: Tensor, mask: Tensor, labels: Tensors, share: float
    ) -> tuple[float, Tensor]:
        self.labels = labels
        loss, dx = self._remote.finish(self.carried(x), mask, labels, share)
        return loss, self.carried(dx)

    def step(self) -> None:
        self._remote.step()


class QuantizedGuard(Guard):
    """A defence with the wire's rounding behind it, for predictions, which pass no Tap."""

    def __init__(self, guard: Guard, tap: Tap) -> None:
        self._guard, self._carried = guard, tap.carried

    def tokens(self, ids: Tensor) -> Tensor:
        return self._guard.tokens(ids)

    def send(self, hidden: Tensor, ids: Tensor | None) -> Tensor:
        return self._carried(self._guard.send(hidden, ids))

    def receive(self, hidden: Tensor) -> Tensor:
        return self._guard.receive(self._carried(hidden))


class TrialOrder(NamedTuple):
    """A trial to run. A confirming one takes other rows, and is scored on the test data."""

    setting: Setting
    effort: Effort
    confirming: bool = False


class Pace(NamedTuple):
    """A model's cost in CPU seconds: for a step, a scored row, and a token through the head."""

    step: float
    row: float
    token: float


class TrialRunner:
    """One device that has all the training rows, and its gateway, in this process."""

    def __init__(self, job: Job, package_folder: Path, rows: Rows) -> None:
        self._job, self.package = job, ModelPackage(package_folder)
        self._joined = InProcessSplit(self.package, SplitSettings.of(job).cut)
        self.placement, self._ends = self._joined.placement, self._joined.device
        self._joined.trainer.remote = self._tap = Tap(self._joined.gateway, self._carry)
        self._train, self._public, self._test = (
            load_examples(self.package, path) for path in (rows.members, rows.outsiders, rows.test)
        )

    def pace(self) -> tuple[Pace, Score]:
        """Also gives a score, for its metric."""
        weights, size = self.package.initial_weights(self._job.seed), self.package.spec.train.batch
        train = partial(self._joined.train, weights, self._train, seed=0, progress=0)
        train(steps=1)
        times = [time.process_time()]
        train(steps=4)
        times.append(time.process_time())
        score = self._joined.evaluate(weights, self._public, limit=2 * size)
        times.append(time.process_time())
        observed, _ = self._send(Sampler(self._ends, 256, 0).attacked(self._train))
        times.append(time.process_time())
        counts = 4, min(2 * size, len(self._public)), len(observed.seen)
        return Pace(*np.maximum(np.diff(times) / counts, 1e-7).tolist()), score

    def run(self, order: TrialOrder) -> DefenceTrial | str:
        """Or why training failed."""
        setting, effort = order.setting, order.effort
        self._ends.guard = guard = make_defence(setting.defence, setting.strength, self._ends)
        self._tap.norms.clear()
        try:
            weights, targets = self._learn(effort.steps)
        except (EdgeflError, NotFinite):
            return "Training diverged. Lower train.lr."
        norms, rows = [*self._tap.norms], self._test if order.confirming else self._public
        evaluate = partial(self._joined.evaluate, weights, rows, limit=effort.scored_rows)
        self._ends.guard = QuantizedGuard(guard, self._tap)
        score = bundle_score = evaluate().value
        if defended := setting.defence != NONE:
            self._ends.guard = Guard()
            bundle_score = evaluate().value
        self._ends.guard = guard
        sampler = Sampler(self._ends, effort.attacked, self._job.seed + order.confirming)
        leak = self._invert(sampler, control=not defended)
        self._infer_labels(leak, sampler, control=not defended)
        if self.package.language:  # its targets are the text over again
            leak.recovery = max(leak.recovery, leak.measures[BATCH_LABELS])
        self._score_norms(leak, norms, targets, control=not defended)
        return DefenceTrial(setting=setting, score=score, bundle_score=bundle_score, leak=leak)

    def _learn(self, steps: int) -> tuple[Weights, list[Indexes]]:
        """Also gives each step's targets."""
        job, (examples, batches) = self._job, recorded(self._train)
        weights = self.package.initial_weights(job.seed)
        targets: list[Indexes] = []
        length = max(MIN_STEPS_A_ROUND, job.train.steps, -(-steps // job.rounds))
        for done in range(0, steps, length):
            weights, _ = self._joined.train(
                weights,
                examples,
                seed=derive_seed(job.seed, "audit", done),
                progress=done / steps,
                steps=min(length, steps - done),
            )
            targets += [batch["target"] for batch in batches]
            batches.clear()
        return weights, targets

    def _carry(self, matrix: Matrix) -> Matrix:
        bits = SplitSettings.of(self._job).bits(self.package.spec.train.bits)
        return decode_matrix(encode_matrix(matrix, bits), *matrix.shape)

    @torch.no_grad()
    def _send(self, batch: Tensors) -> tuple[Observation, Tensor]:
        """What the gateway sees of a batch, and the inputs that it is after."""
        ends, seen = self._ends, self._tap.carried(self._ends.sent(batch))
        if not (scaling := self.package.spec.input_scaling):
            shape: Tensors = {name: batch[name] for name in ("mask", "segments") if name in batch}
            return Observation(seen, partial(ends.head, shape)), batch["ids"][batch["mask"]]
        centre, spread = seen.new_tensor(scaling.centre), seen.new_tensor(scaling.spread)
        observed = Observation(seen, lambda guess: ends.head({"values": centre + spread * guess}))
        return observed, scaled(batch["values"], scaling)

    def _invert(self, sampler: Sampler, *, control: bool) -> Leak:
        known, batch = sampler.known(self._public, self._send), sampler.attacked(self._train)
        if "ids" not in batch:
            return NumberInversion(known).leak(*self._send(batch), control=control)
        inversion = TextInversion(TokenEmbeddings(self.package, self._ends), known)
        return inversion.leak(*self._send(batch), batch["mask"].sum(1).tolist(), control=control)

    def _infer_labels(self, leak: Leak, sampler: Sampler, *, control: bool) -> None:
        tap, in_clear = self._tap, self.placement.remote == "tail"
        if self.package.spec.task == "span-qa" and not in_clear:
            return
        if self.package.language or in_clear:
            batch = sampler.attacked(self._train)
        else:
            batch = sampler.rows(self._train, LABELLED_ROWS)
        self._joined.trainer.add_gradient(batch, 1.0)
        if in_clear:
            read = tap.labels["target"] == batch["target"]
            leak.measures[BATCH_LABELS] = read.float().mean().item()
            return
        attack = GradientMatch(self._ends, tap.answer, batch)
        leak.measures[BATCH_LABELS] = attack.recovery(tap.gradient, batch["target"])
        if control:
            leak.controls[BATCH_LABELS] = attack.recovery(shuffled(tap.gradient), batch["target"])

    def _score_norms(
        self, leak: Leak, norms: list[Tensor], targets: list[Indexes], *, control: bool
    ) -> None:
        if norms and self.package.spec.task == "classify":
            with suppress(NotMeasured):
                leak.measures[NORM_SCORING] = norm_scoring(norms, targets)
                if control:
                    leak.controls[NORM_SCORING] = norm_scoring([*map(shuffled, norms)], targets)
