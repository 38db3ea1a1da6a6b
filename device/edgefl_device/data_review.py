"""What is doubtful in a device's own data, for its owner's eyes: the doctor's, and the status."""

from pathlib import Path

from msgspec.structs import replace

from edgefl.job import Job
from edgefl_models.data.profile import Profile, profile_own_data
from edgefl_models.errors import EdgeflError
from edgefl_models.examples import Examples
from edgefl_models.package import ModelPackage

CHECKED_EXAMPLES = 1000
# The job's sample is not all that there is, so a few readings beyond it are usual.
USUAL_FAR_SHARE = 0.05


def profile_for_job(job: Job, package: ModelPackage, path: Path) -> Profile:
    """What would stop a new job is only a warning here, as this one reads the file regardless."""
    # The package does not tell an empty data.missing from none.
    data = replace(package.spec.data, missing=package.spec.data.missing or job.data.missing)
    try:
        return profile_own_data(path, data)
    except EdgeflError as error:
        return Profile(data=data, rows=0, columns=[], warnings=[str(error)])


def range_warnings(package: ModelPackage, examples: Examples) -> list[str]:
    if not (check := package.task.input_check) or package.modality.reads_tokens or not examples:
        return []
    far = sum(check.count_far(each["values"]) for each in examples.batches(64, CHECKED_EXAMPLES))
    if (share := far / min(len(examples), CHECKED_EXAMPLES)) <= USUAL_FAR_SHARE:
        return []
    return [
        f"{share:.0%} of the examples have a reading far outside the range of the job's sample, "
        "and the model will not trust such readings. Check the sensor and its units."
    ]
