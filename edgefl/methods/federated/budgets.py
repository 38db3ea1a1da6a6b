"""The bytes that a new job gets for an update and for a step, unless it says how to compress."""

from msgspec.structs import replace

from edgefl.codecs.payload import value_count
from edgefl.job import Job
from edgefl.rounds.strategy import Learnable

# Bits for each trainable value, up and down.
ADAPTER_BITS = 0.83, 0.83
LANGUAGE_BITS = 1.27, 3.0
SMALLEST_MODEL = 150_000  # trainable values; a smaller one has little to save


def with_budgets(job: Job, model: Learnable) -> Job:
    """Written into a job when it is made. A stored job without budgets goes on thinning."""
    given, values = job.exchange, value_count(model.shapes)
    chosen = given.keep_up or given.keep_down or given.centroids
    suited = values >= SMALLEST_MODEL and (model.adapters or model.language)
    # The other rules keep every update of a round, and only a thinned one stays small.
    suited &= job.aggregate.rule == "mean"
    if chosen or not suited or not job.takes_budgets:
        return job
    each = ADAPTER_BITS if model.adapters else LANGUAGE_BITS
    up, down = (bits * values / 8000 for bits in each)
    budgets = replace(given, kb_up=given.kb_up or round(up), kb_down=given.kb_down or round(down))
    return replace(job, exchange=budgets)
