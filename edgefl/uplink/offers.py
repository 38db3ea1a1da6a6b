"""Reads the job that a gateway offers."""

import msgspec

from edgefl.job import Job
from edgefl.job.needs import KNOWN
from edgefl.methods import check_choices
from edgefl.wire.messages import Offer
from edgefl_models.errors import EdgeflError


def job_in(offer: Offer) -> Job:
    """Raises EdgeflError if it needs a newer edgefl."""
    try:
        job = msgspec.json.decode(offer.job, type=Job)
    except msgspec.DecodeError as error:
        raise EdgeflError(str(error)) from error
    check_choices(job, simulated=True)
    if unknown := set(offer.needs) - KNOWN:
        raise EdgeflError(f"it needs {', '.join(sorted(unknown))}")
    return job
