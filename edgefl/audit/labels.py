"""Whether an update tells which labels its device has more of than the fleet at large."""

from collections.abc import Iterator

import numpy as np

from edgefl.audit.questioning import mean_logits
from edgefl.audit.ranking import Contest, NotMeasured, Ranking, rank
from edgefl.audit.rows import Rows
from edgefl.audit.training import AuditedRun
from edgefl_models.examples import load_examples
from edgefl_models.weights import add


def measure_labels(outcome: AuditedRun, rows: Rows) -> Ranking:
    """The attack applies the update, and sees which labels the model then leans to."""
    package, network = outcome.trainer.package, outcome.trainer.network
    if package.spec.task != "classify":
        raise NotMeasured(f"The task {package.spec.task} has no labels.")
    labels, probes = package.spec.labels, load_examples(package, rows.test)
    overall = np.array([sum(share.labels.get(n, 0) for share in rows.shares) for n in labels])
    before = mean_logits(network, outcome.first, probes)

    def contests() -> Iterator[Contest]:
        for device in outcome.watched:
            drawn = [label for batch in device.batches for label in batch["target"]]
            counts = np.bincount(np.array(drawn, np.int64), minlength=len(labels))
            favoured = counts * overall.sum() > overall * len(drawn)
            shift = mean_logits(network, add(outcome.first, device.view()), probes) - before
            yield Contest(shift[favoured], shift[~favoured & (overall > 0)])

    return rank(contests(), "Every device has the same mix of labels.")
