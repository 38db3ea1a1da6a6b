"""Reads the job that a gateway offers."""

import msgspec

from edgefl.job import Job, JobDict
from edgefl.job.plugins import check_needs, chosen_plugins
from edgefl.wire.messages import Offer
from edgefl_models.errors import EdgeflError


def job_in(offer: Offer) -> Job:
    """Raises EdgeflError, which says what this install lacks for it."""
    check_needs(offer.needs)
    try:
        job = Job.from_table(msgspec.json.decode(offer.job, type=JobDict))
        for plugin in chosen_plugins(job, on_device=True):
            if settings := getattr(plugin, "Settings", None):
                settings.of(job)
    except msgspec.DecodeError as error:
        raise EdgeflError(f"the job needs a newer edgefl or plugin: {error}") from error
    return job
