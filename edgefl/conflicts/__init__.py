"""Settings that cannot hold together, each with its reason."""

from collections.abc import Iterator

from edgefl.conflicts.one_shot import with_one_upload
from edgefl.conflicts.pooled import with_pooled_experts
from edgefl.conflicts.privacy import of_privacy
from edgefl.conflicts.split import of_defence, with_split
from edgefl.job import Job


def conflicts(job: Job) -> Iterator[str]:
    if job.uploads_once:
        yield from with_one_upload(job)
    if job.pools_experts:
        yield from with_pooled_experts(job)
    if job.splits_model:
        yield from with_split(job)
    yield from of_defence(job)
    yield from _of_rounds(job)
    yield from of_privacy(job)
    yield from _of_budgets(job)


def _of_budgets(job: Job) -> Iterator[str]:
    given = job.exchange
    for way, budget, share in (
        ("up", given.kb_up, given.keep_up),
        ("down", given.kb_down, given.keep_down),
    ):
        if budget and share:
            yield f"exchange.kb_{way} and exchange.keep_{way} both say how much is sent. Keep one."
        if budget and not job.takes_budgets:
            yield (
                f'exchange.kb_{way} is for method "federated" with codec "kmeans" and no secure '
                "sum. Remove it."
            )


def _of_rounds(job: Job) -> Iterator[str]:
    settings = job.round
    if settings.buffer and settings.quorum:
        yield "round.buffer and round.quorum both say when a round closes. Keep one."
    for key, needed in (("quorum", settings.quorum), ("buffer", settings.buffer)):
        if needed and settings.sample and needed > settings.sample:
            yield f"round.{key} is {needed}, but round.sample chooses only {settings.sample}."
