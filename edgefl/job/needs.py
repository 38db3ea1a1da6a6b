"""What a job may need of a device. A fleet never upgrades all at once."""

from itertools import compress

from edgefl.job import Job
from edgefl_models.spec import FORMAT, ModelSpec
from edgefl_models.tasks import TASKS

PRIVACY = ("privacy:secure-sum", "privacy:record", "privacy:device")
METHODS = ("method:one-shot", "method:pooled-experts", "method:split")
BUDGETS = "exchange:budgets"
KNOWN = frozenset({f"kit:{FORMAT}", *PRIVACY, *METHODS, BUDGETS, *(f"task:{t}" for t in TASKS)})


def needs_of(job: Job, spec: ModelSpec) -> tuple[str, ...]:
    """A new job key that a device must not ignore belongs here, whenever the job sets it."""
    used = job.privacy.secure_sum, job.privacy.protects_records, job.privacy.protects_devices
    method = [need for need in METHODS if need == f"method:{job.method}"]
    budgets = [BUDGETS] if job.exchange.kb_up or job.exchange.kb_down else []
    model = f"kit:{spec.format}", f"task:{spec.task}"
    return *model, *compress(PRIVACY, used), *method, *budgets
