"""Builds the kit that a job describes. Importing this loads torch."""

from pathlib import Path

from edgefl.job import Job
from edgefl_models.kit import Kit
from edgefl_models.kit_building import build_kit


def build_job_kit(folder: Path, job: Job, sample: Path | None) -> Kit:
    folder.mkdir()
    return build_kit(
        folder,
        job.data.settings(),
        job.model.settings(),
        job.train,
        sample=sample,
        seed=job.seed,
        start_from=Path(job.model.start_from) if job.model.start_from else None,
    )
