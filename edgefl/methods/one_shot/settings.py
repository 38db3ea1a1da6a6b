"""Settings that a single upload rules out, each with its reason."""

from collections.abc import Iterator

from edgefl.job import Job


def with_one_upload(job: Job) -> Iterator[str]:
    apart, once = "keeps each device's model as an expert", "has each device train and upload once"
    for key, value, reason in (
        ("privacy.secure_sum", job.privacy.secure_sum, apart),
        ("privacy.unit", job.privacy.unit != "record", apart),
        ("aggregate.rule", job.aggregate.rule != "mean", apart),
        ("aggregate.norm_bound", job.aggregate.norm_bound, apart),
        ("exchange.keep_down", job.exchange.keep_down, "passes the uploads on as they are"),
        ("exchange.momentum", job.exchange.momentum, once),
        ("round.buffer", job.round.buffer, once),
        ("round.sample", job.round.sample, once),
        ("round.staleness", job.round.staleness, once),
        ("round.new_rows", job.round.new_rows, once),
        ("simulate.faults.away", job.simulate.faults.away, once),
    ):
        if value:
            yield f'method "one-shot" {reason}, so {key} cannot apply. Remove it.'
    if job.exchange.codec not in ("kmeans", "none", "auto"):
        yield (
            f'exchange.codec "{job.exchange.codec}" needs later rounds to make up for what it '
            'drops, and method "one-shot" has none. Choose "kmeans" or "none".'
        )
    if job.one_shot.gate == "centroids" and job.privacy.epsilon is not None:
        yield (
            'one_shot.gate "centroids" sends means of the rows without noise, which '
            "privacy.epsilon would not cover. Choose another gate."
        )
