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


def _of_rounds(job: Job) -> Iterator[str]:
    settings = job.round
    if settings.buffer and settings.quorum:
        yield "round.buffer and round.quorum both say when a round closes. Keep one."
    for key, needed in (("quorum", settings.quorum), ("buffer", settings.buffer)):
        if needed and settings.sample and needed > settings.sample:
            yield f"round.{key} is {needed}, but round.sample chooses only {settings.sample}."
