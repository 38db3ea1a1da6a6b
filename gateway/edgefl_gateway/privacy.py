"""Keeps the operator's commands within the job's privacy budget."""

from typing import Any

from msgspec.structs import replace

from edgefl.job import Job
from edgefl.privacy.accounting import budget_of
from edgefl.privacy.fleet_budget import EPSILON, RESTORED, charged, next_noise
from edgefl.rounds.gateway_state import JobProgress
from edgefl_gateway.records import Assignment
from edgefl_gateway.store import GatewayStore
from edgefl_models.errors import EdgeflError
from edgefl_models.package import ModelPackage

SPENT_BEFORE = (
    "A private job that a rollback brings back can have no more rounds, as they would spend its "
    "epsilon again. `edgefl gateway new-job` starts another, whose epsilon comes on top."
)


def check_budget(job: Job) -> None:
    if job.privacy.epsilon is not None:
        budget_of(job.privacy.epsilon, job.privacy.delta)


def with_bound(job: Job, package: ModelPackage) -> Job:
    """Writes the device level's bound into the job, as its default depends on the model."""
    if not job.privacy.protects_devices:
        return job
    bound = job.privacy.update_bound(package.spec.train, package.shapes)
    return replace(job, privacy=replace(job.privacy, clip=bound))


def check_room_for_rounds(assignment: Assignment, progress: JobProgress) -> None:
    job = assignment.job
    if assignment.only_serves:
        raise EdgeflError(SPENT_BEFORE)
    if job.privacy.protects_devices and next_noise(job, progress.notes, 0) is None:
        raise EdgeflError(
            f"The job's epsilon of {job.privacy.epsilon:g} is spent, so it can have no more "
            "rounds. `edgefl gateway new-job` starts another, whose epsilon comes on top."
        )


def more_rounds_warning(job: Job) -> str:
    if job.privacy.epsilon is None:
        return ""
    shared = (
        f"The job's epsilon stays {job.privacy.epsilon:g}. The rounds to come share what is left "
        "of it, so they get more noise."
    )
    return (
        shared + " A device that has spent its own trains no more." * job.privacy.protects_records
    )


def check_last_round(store: GatewayStore, last_round: int | None) -> None:
    done = store.progress().version.round
    if last_round is not None and not store.assignment().job.privacy.protects_devices:
        raise EdgeflError("--last-round is for a job with device-level privacy. Leave it out.")
    if last_round is not None and last_round < done:
        raise EdgeflError(f"--last-round is {last_round}, but the backup holds round {done}.")


def noise_of_next_round(store: GatewayStore) -> float | None:
    """None unless the job has a budget at the device level, and some of it left."""
    assignment, progress = store.assignment(), store.progress()
    if assignment.only_serves or not assignment.job.privacy.protects_devices:
        return None
    return next_noise(assignment.job, progress.notes, progress.version.round)


def charge_lost_rounds(store: GatewayStore, noise: float, after: int, last_round: int) -> str:
    """Pays for rounds that were published since the backup, which gives their `noise`."""
    job, checkpoint = store.assignment().job, store.checkpoint()
    progress = checkpoint.progress
    done, lost = progress.version.round, max(0, min(last_round, job.rounds) - after)
    notes = charged(job, progress.notes, noise, lost) if lost else progress.notes
    told = f"The {lost} round(s) lost since the backup are charged to the privacy budget."
    if next_noise(job, notes, done) is None:
        store.save_job(replace(job, rounds=done or 1))
        told += " Nothing is left of it, so the job ends here."
    store.database.put("checkpoint", replace(checkpoint, progress=replace(progress, notes=notes)))
    store.record("lost rounds", rounds=lost)
    return told


def privacy_status(job: Job, progress: JobProgress) -> dict[str, Any]:
    """Only devices know what they have spent at the record level."""
    privacy, notes = job.privacy, progress.notes
    if privacy.epsilon is None:
        return {"epsilon": None, "privacy": None}
    return {
        "epsilon": notes.get(EPSILON, 0.0) if privacy.protects_devices else None,
        "privacy": {
            "unit": privacy.unit,
            "budget": privacy.epsilon,
            "delta": privacy.delta,
            "uncounted_after_round": int(notes[RESTORED]) if RESTORED in notes else None,
        },
    }
