"""What a host recovers of the text that another device of a pool trains on."""

from pathlib import Path

from benchmarks.pooled.learning import JOB, POOLS
from benchmarks.split.audit import MAX_FROM_SHUFFLED, MIN_RECOVERY
from edgefl.audit.activations.auditing import audit_activations
from edgefl.bench.reference_jobs import Figures, reference_job
from edgefl.simulation.progress import Progress


def measure_audit(data_dir: Path | None) -> Figures:
    """`met` says that the measure works."""
    job = reference_job(JOB, data_dir, *POOLS["pooled"])
    results = audit_activations(job, Progress(job.rounds)).results
    found, blind = max(r.recovery for r in results), max(r.control or 0 for r in results)
    return {"met": found >= MIN_RECOVERY and blind <= MAX_FROM_SHUFFLED, "results": results}
