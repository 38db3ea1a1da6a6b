"""Picks the rules by which the gateway leads a job."""

from edgefl.job import Job
from edgefl.rounds.coordinator import Coordinator
from edgefl.rounds.one_shot_coordinator import OneShotCoordinator


def coordinator_for(job: Job) -> type[Coordinator]:
    return OneShotCoordinator if job.uploads_once else Coordinator
