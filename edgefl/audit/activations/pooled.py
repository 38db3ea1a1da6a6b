"""Audits pooled experts: what a host makes of the hidden states that another device sends it.

A host gets each token alone, without its place, and has its own rows and backbone. Here it also
gets the other hosts' tokens and experts, which a real one could only imitate from their answers.
"""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from edgefl.audit.activations.findings import (
    BATCH_LABELS,
    NORM_SCORING,
    HostView,
    PooledFindings,
    Setting,
    results_of,
)
from edgefl.audit.activations.inversion import Observation, shuffled
from edgefl.audit.activations.samples import ATTACKED_TOKENS, Sampler
from edgefl.audit.activations.text_inversion import TextInversion
from edgefl.audit.findings import Gap
from edgefl.audit.rows import Rows
from edgefl.job import Job
from edgefl.methods.pooled_experts.host import wire_bits
from edgefl.methods.pooled_experts.in_process import InProcessPool
from edgefl.methods.pooled_experts.settings import PooledSettings
from edgefl.methods.pooled_experts.turn import Turn
from edgefl.methods.split.defences.catalogue import NONE
from edgefl.methods.split.defences.lexicon import TokenEmbeddings
from edgefl.seeds import derive_seed
from edgefl.simulation.progress import Progress
from edgefl.training.packages import build_job_package
from edgefl.wire.tensors import decode_matrix, encode_matrix
from edgefl_models.architectures.base import LayerRange
from edgefl_models.architectures.moe import MoELayer
from edgefl_models.errors import EdgeflError
from edgefl_models.package import load_examples
from edgefl_models.tasks.heads.base import Network, Tensors
from edgefl_models.training.optimizer import load_weights
from edgefl_models.training.trainer import Trainer
from edgefl_models.weights import Weights

TRAINING_SHARE = 0.6  # of the audit's time
TOKENS_A_MINUTE = 60
SCORED_ROWS = 500
CONTEXT = 12  # tokens
NO_TAIL = "It matches the gradient at a gateway's cut. A host's gradients are not attacked."


class PooledAudit:
    """The audit of a pool: trains it in this process, and attacks its first and last steps."""

    def __init__(self, job: Job, rows: Rows, folder: Path, progress: Progress) -> None:
        self._job, self._progress = job, progress
        self._package = package = build_job_package(folder / "package", job, rows.sample)
        if not package.modality.reads_tokens:
            raise EdgeflError(
                "For pooled experts the audit recovers tokens, and this job's inputs are numbers."
            )
        loaded = {
            each.name: load_examples(package, each.path, growing=True) for each in rows.shares
        }
        self._examples = {name: loaded[name] for name in sorted(loaded) if loaded[name]}
        if len(self._examples) < 2:
            raise EdgeflError("The audit needs two devices with rows: a host, and whom it serves.")
        self._test = load_examples(package, rows.test)
        self._victim, *_, self._host = self._examples
        self._pool = InProcessPool(job, package.folder, [*self._examples])
        self._backbones = dict.fromkeys(
            self._examples, self._pool.package.initial_weights(job.seed)
        )
        self._sender, self._copy = Trainer(package), Trainer(package)

    def run(self, minutes: float) -> PooledFindings:
        job, deadline = self._job, time.monotonic() + TRAINING_SHARE * minutes * 60
        minimum, limit = ATTACKED_TOKENS
        self._tokens = min(limit, max(minimum, int(TOKENS_A_MINUTE * minutes)))
        first, done = self._pool.package.whole.initial_weights(job.seed), 0
        views = [*self._attack(first, first, done)]
        while not done or (done < job.rounds and time.monotonic() < deadline):
            self._round(done)
            done += 1
            self._progress.say(f"round {done}/{job.rounds}")
        experts = self._pool.stacked()
        sender, host = (self._backbones[name] | experts for name in (self._victim, self._host))
        views += self._attack(sender, host, done)
        if done < job.rounds:
            self._progress.note(f"Time ran out after round {done}. Raise --minutes.")
        self._progress.note(f"{self._host} attacks what {self._victim} sends in its next step.")
        return PooledFindings(
            method=job.method,
            model=job.model.name,
            task=self._package.spec.task,
            metric=self._metric,
            results=[
                result
                for v in views
                for result in results_of(v.leak, Setting(), v.score, layer=v.layer, round=v.round)
            ],
            not_measured=[Gap(name, NONE, NO_TAIL) for name in (BATCH_LABELS, NORM_SCORING)],
            notes=self._progress.notes,
            views=views,
            verdict=[*_conclusions(views)],
        )

    def _round(self, done: int) -> None:
        job, pool = self._job, self._pool
        for name, examples in self._examples.items():
            experts, trainer = pool.device(name)
            turn = Turn(name, done + 1, experts, lambda: pool.pool, lambda: False)
            seed, progress = derive_seed(job.seed, name, done + 1), job.progress(done)
            state, _ = turn.take(trainer, self._backbones[name], examples, seed, progress)
            takers = self._examples if PooledSettings.of(job).backbone == "relay" else [name]
            self._backbones.update(dict.fromkeys(takers, state))

    def _attack(self, sender: Weights, host: Weights, done: int) -> Iterator[HostView]:
        copy = self._copy.network.eval()
        load_weights(copy, self._package.spec, host)
        score = self._sender.evaluate(sender, self._test, limit=SCORED_ROWS)
        self._metric = score.metric
        sampler = Sampler(copy, self._tokens, self._job.seed)
        batch = sampler.attacked(self._examples[self._victim])
        for layer in range(self._package.spec.model.layers):
            known = sampler.known(self._examples[self._host], partial(self._send, copy, layer))
            observed, ids = self._send(self._sender.network, layer, batch)
            # Backbones drift apart, and much of that is one offset.
            observed = observed._replace(
                seen=observed.seen - observed.seen.mean(0) + known.activations.mean(0)
            )
            inversion = TextInversion(TokenEmbeddings(self._package, copy), known)
            leak = inversion.leak(observed, ids, batch["mask"].sum(1).tolist(), control=True)
            self._progress.say(f"  layer {layer + 1}: recovery {leak.recovery:.2f}")
            yield HostView(layer + 1, done, score.value, leak)

    @torch.no_grad()
    def _send(self, sender: Network, layer: int, batch: Tensors) -> tuple[Observation, Tensor]:
        sent = _expert_inputs(sender, layer, batch["ids"], batch["mask"], batch.get("segments"))
        wired = encode_matrix(sent.cpu().numpy(), wire_bits(self._job, self._victim, self._host))
        seen = torch.from_numpy(decode_matrix(wired, *sent.shape)).to(sent.device)
        return Observation(seen, partial(self._in_any_order, layer)), batch["ids"][batch["mask"]]

    def _in_any_order(self, layer: int, embeddings: Tensor) -> Tensor:
        """(T, W) -> (T, W). The host cannot rebuild the rows, so it makes some up."""
        count, device = len(embeddings), embeddings.device
        order = shuffled(torch.arange(count, device=device), seed=1)
        rows = F.pad(embeddings[order], (0, 0, 0, -count % CONTEXT)).unflatten(0, (-1, CONTEXT))
        mask = (torch.arange(len(rows) * CONTEXT, device=device) < count).view(-1, CONTEXT)
        return _expert_inputs(self._copy.network, layer, rows, mask)[order.argsort()]


def _expert_inputs(
    network: Network, layer: int, given: Tensor, mask: Tensor, segments: Tensor | None = None
) -> Tensor:
    """(T, W), in the order of the text. `given` is ids, or their embeddings."""
    mixture = [each for each in network.modules() if isinstance(each, MoELayer)][layer]
    caught: list[Tensor] = []
    with mixture.register_forward_pre_hook(lambda _, inputs: caught.append(inputs[0])):
        network.backbone.run_layers(
            LayerRange(slice(layer + 1), leaves=False), given, mask, segments
        )
    return caught[0]


def _conclusions(views: list[HostView]) -> Iterator[str]:
    for number in dict.fromkeys(view.round for view in views):
        worst = max((v for v in views if v.round == number), key=lambda v: v.leak.recovery)
        when = f"After round {number}" if number else "In the first step"
        yield (
            f"{when}, a host names {worst.leak.recovery:.0%} of the tokens that it "
            f"is sent in layer {worst.layer}."
        )
    yield (
        "This host was given every expert and all hosts' tokens. A real one gets only its share, "
        "and the audit, not the host, put the recovered tokens in order."
    )
    yield "Pooled experts have no defence. Pool only with devices that may read your text."
