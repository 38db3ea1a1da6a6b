"""Audits a job whose devices send activations."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from edgefl.audit.activations.findings import PooledFindings, SplitFindings
from edgefl.audit.activations.pooled import PooledAudit
from edgefl.audit.activations.split import SplitAudit
from edgefl.audit.rows import divide
from edgefl.job import Job
from edgefl.simulation.progress import Progress

MINUTES = 10.0


def audit_activations(
    job: Job, progress: Progress, minutes: float | None = None, defences: Sequence[str] = ()
) -> SplitFindings | PooledFindings:
    """Without `defences`, a split job is tried under all."""
    with tempfile.TemporaryDirectory(prefix="edgefl-audit-") as name:
        job, rows = divide(job, Path(name), progress.note)
        if job.method == "pooled-experts":
            return PooledAudit(job, rows, Path(name), progress).run(minutes or MINUTES)
        return SplitAudit(job, rows, Path(name), progress).run(minutes or MINUTES, defences)
