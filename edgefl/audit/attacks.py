"""Attacks on a federated job: membership inference, label inference and token recovery."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from edgefl.audit.ranking import Candidates, NotMeasured, Ranking, rank
from edgefl.audit.rows import Rows
from edgefl.audit.training import AuditedRun, Watched
from edgefl_models.examples import NO_TARGET, Examples
from edgefl_models.package import ModelPackage, load_examples
from edgefl_models.tasks.heads.base import Network, Tensors
from edgefl_models.tasks.heads.language import CausalLM, Seq2SeqLM
from edgefl_models.training.optimizer import load_weights
from edgefl_models.weights import Weights, add

MAX_EXAMPLES = 1000  # of each kind
PROBED_ROWS = 64
PROBED_TEXTS = 8
PROBED_POSITIONS = 128

Floats = NDArray[np.floating]
Attack = Callable[[Weights], Floats]


def measure_membership(outcome: AuditedRun, rows: Rows) -> Ranking:
    """Whether a low loss tells which rows the model was trained on (Yeom et al., 2018)."""
    package, network = outcome.trainer.package, outcome.trainer.network
    members, outsiders = (
        -losses(network, outcome.released, load_examples(package, file, growing=True), MAX_EXAMPLES)
        for file in (rows.members, rows.outsiders)
    )
    return rank([Candidates(members, outsiders)], "The rows kept from the fleet make no example.")


def measure_labels(outcome: AuditedRun, rows: Rows) -> Ranking:
    """Whether the model leans, after an update, to the labels that its device has more of."""
    package, network = outcome.trainer.package, outcome.trainer.network
    if package.spec.task != "classify":
        raise NotMeasured(f"The task {package.spec.task} has no labels.")
    labels, probes = package.spec.labels, load_examples(package, rows.test)
    overall = np.array([sum(share.labels.get(n, 0) for share in rows.shares) for n in labels])
    before = mean_logits(network, outcome.first, probes)

    def comparisons() -> Iterator[Candidates]:
        for device in outcome.watched:
            drawn = [label for batch in device.batches for label in batch["target"]]
            counts = np.bincount(np.array(drawn, np.int64), minlength=len(labels))
            favoured = counts * overall.sum() > overall * len(drawn)
            shift = mean_logits(network, add(outcome.first, device.view()), probes) - before
            yield Candidates(shift[favoured], shift[~favoured & (overall > 0)])

    return rank(comparisons(), "Every device has the same mix of labels.")


def measure_tokens(outcome: AuditedRun, rows: Rows) -> Ranking:
    """Whether an update tells which tokens its device trained on, by the stronger attack.

    Common words are on every device, and guessing them takes no update. So a token that a device
    trained on is set only against tokens just as frequent in the fleet, which it never held.
    """
    package = outcome.trainer.package
    if not package.modality.reads_tokens:
        raise NotMeasured("The inputs are numbers, so there are no tokens.")
    attacks = list(_attacks(outcome, rows))
    if not attacks:
        raise NotMeasured(
            "The embeddings are frozen and the model predicts no tokens, so an update has no "
            "part for each token. It still depends on the text."
        )
    watched, held = {device.name for device in outcome.watched}, {}
    overall = np.zeros(package.spec.tokens.size, np.int64)
    for share in rows.shares:
        counts = _counts(package, share.path)
        overall += counts
        if share.name in watched:
            held[share.name] = counts > 0

    def comparisons(attack: Attack) -> Iterator[Candidates]:
        for device in outcome.watched:
            scores, holds = attack(device.view())[: len(overall)], held[device.name]
            drawn = holds & _drawn(package, device)
            for frequency in np.intersect1d(overall[drawn], overall[~holds]):
                alike = overall == frequency
                yield Candidates(scores[alike & drawn], scores[alike & ~holds])

    alike = "No device lacks a token as frequent as one of its own, so none can be told apart."
    return max(rank(comparisons(attack), alike) for attack in attacks)


def _attacks(outcome: AuditedRun, rows: Rows) -> Iterator[Attack]:
    package, network = outcome.trainer.package, outcome.trainer.network
    size = package.spec.tokens.size
    tables = [
        name for name, shape in package.shapes.items() if len(shape) == 2 and shape[0] == size
    ]
    if tables:  # only the rows of the tokens that were read get a gradient from the input
        yield lambda update: np.square(np.hstack([update[name] for name in tables])).sum(1)
    if package.language:  # and the tokens that were predicted become likelier
        probes = load_examples(package, rows.test)
        before = mean_logits(network, outcome.first, probes)
        yield lambda update: mean_logits(network, add(outcome.first, update), probes) - before


def _counts(package: ModelPackage, file: Path) -> NDArray[np.int64]:
    counts, task = np.zeros(package.spec.tokens.size, np.int64), package.task
    for text in task.texts(task.read(file, growing=True)):
        np.add.at(counts, task.encoder.pieces(text).ids, 1)
    return counts


def _drawn(package: ModelPackage, device: Watched) -> NDArray[np.bool_]:
    drawn = np.zeros(package.spec.tokens.size, bool)
    for batch in device.batches:
        drawn[batch["ids"][batch["mask"]]] = True
        if package.language:
            drawn[batch["target"][batch["target"] >= 0]] = True
    return drawn


@contextmanager
def _holding(network: Network, weights: Weights) -> Iterator[None]:
    """Without label smoothing, under which a memorized row's loss would rise again."""
    load_weights(network, network.spec, weights)
    network.eval()
    backbone, smoothing = network.backbone, network.backbone.label_smoothing
    backbone.label_smoothing = 0.0
    try:
        yield
    finally:
        backbone.label_smoothing = smoothing
        backbone.penalty()
        backbone.take_expert_counts()


def losses(network: Network, weights: Weights, examples: Examples, limit: int) -> Floats:
    """Of each example on its own, for a random `limit` of them."""
    random, found = np.random.default_rng(0), []
    # Without a generator, span-qa gives texts to answer and no target.
    varied = random if network.spec.task == "span-qa" else None
    with _holding(network, weights):
        for index in random.permutation(len(examples))[:limit]:
            row = network.tensors(examples.take(np.array([index]), varied))
            # Gradients stay on: a language head takes some to compute a long row's loss.
            found.append(network.loss(row).item())
            network.backbone.penalty()
    return np.array(found)


def mean_logits(network: Network, weights: Weights, examples: Examples) -> Floats:
    """How much a classifier leans to each label, or a language model to each token."""
    count = PROBED_ROWS if network.spec.task == "classify" else PROBED_TEXTS
    batch = network.tensors(next(examples.batches(count, count)))
    with _holding(network, weights), torch.no_grad():
        if network.spec.task == "classify":
            return network(batch).mean(0).cpu().numpy()
        hidden = _hidden(network, batch)[batch["target"] != NO_TARGET]
        some = hidden[:: 1 + len(hidden) // PROBED_POSITIONS]
        return network.backbone.logits(some).mean(0).cpu().numpy()


def _hidden(network: Network, batch: Tensors) -> torch.Tensor:
    backbone, mask = network.backbone, batch["mask"]
    if isinstance(network, Seq2SeqLM):
        real = batch["target"] != NO_TARGET
        return backbone.decode(batch["written"], real, None, network.read(batch), mask)[0]
    if isinstance(network, CausalLM):
        return backbone.decode(batch["ids"], mask)[0]
    return backbone.encode(batch["ids"], mask)
