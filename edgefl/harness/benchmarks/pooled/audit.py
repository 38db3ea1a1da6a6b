"""What a host recovers of the text that another device of a pool trains on."""

from pathlib import Path

from edgefl.harness.benchmarks.pooled.learning import JOB, POOLS
from edgefl.harness.benchmarks.reference_jobs import Figures, reference_job
from edgefl.harness.benchmarks.split.audit import LEAST_RECOVERY, MOST_FROM_SHUFFLED
from edgefl.harness.progress import Progress
from edgefl.privacy.audit.activations.auditing import audit_activations


def measure_audit(data_dir: Path | None) -> Figures:
    """`met` says that the measure works."""
    job = reference_job(JOB, data_dir, *POOLS["pooled"])
    results = audit_activations(job, Progress(job.rounds)).results
    found, blind = max(r.recovery for r in results), max(r.control or 0 for r in results)
    return {"met": found >= LEAST_RECOVERY and blind <= MOST_FROM_SHUFFLED, "results": results}
