"""Reads a job that a gateway stored with a codec that is gone."""

from msgspec.structs import replace

from edgefl.job import Job
from edgefl.job.tables import SHARED

RETIRED_CODECS = ("rows", "grid", "coarse")
RETIRED_PROTOCOL = "privacy:secure-sum"  # as an earlier gateway names it among a job's needs


def migrated(job: Job) -> Job:
    """It keeps its weights and rounds. The steps of earlier rounds no longer decode."""
    if job.exchange.codec not in RETIRED_CODECS:
        return job
    needs_single_updates = (
        job.method != "federated"
        or job.aggregate.rule != "mean"
        or job.aggregate.norm_bound
        or job.round.buffer
        or job.round.staleness
        or job.privacy.protects_devices
    )
    if needs_single_updates:
        return replace(job, exchange=replace(job.exchange, codec="kmeans"))
    return replace(job, exchange=replace(job.exchange, codec=SHARED, keep_up=None, keep_down=None))
