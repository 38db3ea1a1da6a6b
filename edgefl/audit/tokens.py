"""Whether an update tells which tokens its device trained on.

Common words are on every device, and guessing them takes no update. So a token that a device
trained on is set only against tokens just as frequent in the fleet, which that device never held.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgefl.audit.questioning import Floats, mean_logits
from edgefl.audit.ranking import Contest, NotMeasured, Ranking, rank
from edgefl.audit.rows import Rows
from edgefl.audit.training import AuditedRun, Watched
from edgefl_models.examples import load_examples
from edgefl_models.package import ModelPackage
from edgefl_models.weights import Weights, add

Attack = Callable[[Weights], Floats]


def measure_tokens(outcome: AuditedRun, rows: Rows) -> Ranking:
    """The stronger of the attacks that apply."""
    package = outcome.trainer.package
    if package.spec.modality != "text":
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

    def contests(attack: Attack) -> Iterator[Contest]:
        for device in outcome.watched:
            scores, holds = attack(device.view())[: len(overall)], held[device.name]
            drawn = holds & _drawn(package, device)
            for frequency in np.intersect1d(overall[drawn], overall[~holds]):
                alike = overall == frequency
                yield Contest(scores[alike & drawn], scores[alike & ~holds])

    alike = "No device lacks a token as frequent as one of its own, so none can be told apart."
    return max(rank(contests(attack), alike) for attack in attacks)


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
