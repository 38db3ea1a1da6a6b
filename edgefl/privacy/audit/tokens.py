"""Whether an update tells which tokens its device trained on.

Common words are on every device, and guessing them takes no update. So a token that a device
trained on is set only against tokens just as frequent in the fleet, which that device never held.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgefl.privacy.audit.questioning import Floats, mean_logits
from edgefl.privacy.audit.ranking import Contest, NotMeasured, Ranking, rank
from edgefl.privacy.audit.rows import Rows
from edgefl.privacy.audit.training import Outcome, Watched
from edgefl_models.examples import load_examples
from edgefl_models.kit import Kit
from edgefl_models.weights import Weights, add

Attack = Callable[[Weights], Floats]


def measure_tokens(outcome: Outcome, rows: Rows) -> Ranking:
    """The stronger of the attacks that apply."""
    kit = outcome.trainer.kit
    if kit.blueprint.input_kind != "text":
        raise NotMeasured("The inputs are numbers, so there are no tokens.")
    attacks = list(_attacks(outcome, rows))
    if not attacks:
        raise NotMeasured(
            "The embeddings are frozen and the model predicts no tokens, so an update has no "
            "part for each token. It still depends on the text."
        )
    watched, held = {device.name for device in outcome.watched}, {}
    overall = np.zeros(kit.blueprint.tokens.size, np.int64)
    for share in rows.shares:
        counts = _counts(kit, share.path)
        overall += counts
        if share.name in watched:
            held[share.name] = counts > 0

    def contests(attack: Attack) -> Iterator[Contest]:
        for device in outcome.watched:
            scores, holds = attack(device.view())[: len(overall)], held[device.name]
            drawn = holds & _drawn(kit, device)
            for frequency in np.intersect1d(overall[drawn], overall[~holds]):
                alike = overall == frequency
                yield Contest(scores[alike & drawn], scores[alike & ~holds])

    alike = "No device lacks a token as frequent as one of its own, so none can be told apart."
    return max(rank(contests(attack), alike) for attack in attacks)


def _attacks(outcome: Outcome, rows: Rows) -> Iterator[Attack]:
    kit, network = outcome.trainer.kit, outcome.trainer.network
    size = kit.blueprint.tokens.size
    tables = [name for name, shape in kit.shapes.items() if len(shape) == 2 and shape[0] == size]
    if tables:  # only the rows of the tokens that were read get a gradient from the input
        yield lambda update: np.square(np.hstack([update[name] for name in tables])).sum(1)
    if kit.language:  # and the tokens that were predicted become likelier
        probes = load_examples(kit, rows.test)
        before = mean_logits(network, outcome.first, probes)
        yield lambda update: mean_logits(network, add(outcome.first, update), probes) - before


def _counts(kit: Kit, file: Path) -> NDArray[np.int64]:
    counts, task = np.zeros(kit.blueprint.tokens.size, np.int64), kit.task
    for text in task.texts(task.read(file, growing=True)):
        np.add.at(counts, task.encoder.pieces(text).ids, 1)
    return counts


def _drawn(kit: Kit, device: Watched) -> NDArray[np.bool_]:
    drawn = np.zeros(kit.blueprint.tokens.size, bool)
    for batch in device.batches:
        drawn[batch["ids"][batch["mask"]]] = True
        if kit.language:
            drawn[batch["target"][batch["target"] >= 0]] = True
    return drawn
