"""Builds the package that a job describes. Importing this loads torch."""

from pathlib import Path

from msgspec.structs import replace

from edgefl.job import Job
from edgefl_models.data import guess_data
from edgefl_models.package import ModelPackage
from edgefl_models.package_building import build_package
from edgefl_models.settings import TrainSettings


def build_job_package(folder: Path, job: Job, sample: Path | None) -> ModelPackage:
    folder.mkdir()
    return build_package(
        folder,
        job.data.settings(),
        job.model.settings(),
        _training(job, sample),
        sample=sample,
        seed=job.seed,
        start_from=Path(job.model.start_from) if job.model.start_from else None,
    )


def _training(job: Job, sample: Path | None) -> TrainSettings:
    """Noise grows with the number of weights, so under it a pretrained model trains its head."""
    train, data = job.train, job.data.settings()
    left_open = train.only is None and train.lora_rank is None and not job.model.start_from
    if job.privacy.epsilon is None or not job.model.pretrained or not left_open:
        return train
    task = data.task or (guess_data(sample, data).task if sample else None) or "classify"
    return replace(train, only="head") if task in ("classify", "regress") else train
