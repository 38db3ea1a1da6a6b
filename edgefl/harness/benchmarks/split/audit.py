"""A default audit of `intents-minilm` as a split job, cut after one layer."""

import os
import time
from pathlib import Path

from edgefl.harness.benchmarks.reference_jobs import Figures, reference_job
from edgefl.harness.progress import Progress
from edgefl.privacy.audit.activations.auditing import audit_activations
from edgefl.privacy.audit.activations.findings import INVERSIONS, SplitFindings, Trial
from edgefl.privacy.audit.activations.verdict import undefended

LEAST_RECOVERY = 0.8
MOST_FROM_SHUFFLED = 0.05
MOST_SECONDS = 660


def measure_audit(data_dir: Path | None) -> Figures:
    """`met` leaves the defences out: that none is cheap is a finding too."""
    job = reference_job("intents-minilm", data_dir, "method=split")
    started, cpu_before = time.monotonic(), sum(os.times()[:4])
    findings = audit_activations(job, Progress(job.rounds))
    seconds, cpu_seconds = time.monotonic() - started, sum(os.times()[:4]) - cpu_before
    assert isinstance(findings, SplitFindings)
    leak = undefended(findings.confirmed).leak
    shuffled = max(leak.controls[name] for name in INVERSIONS)
    works = leak.recovery >= LEAST_RECOVERY and shuffled <= MOST_FROM_SHUFFLED
    return {
        "met": works and seconds <= MOST_SECONDS,
        "undefended": leak.recovery,
        "shuffled": shuffled,
        "halving_within_3_points": findings.halving,
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
        "verdict": findings.verdict,
        "effort": findings.effort,
        "ranking": [_figures(trial) for trial in findings.ranking],
        "confirming_effort": findings.confirming_effort,
        "confirmed": [_figures(trial) for trial in findings.confirmed],
    }


def _figures(trial: Trial) -> Figures:
    scores = {"score": trial.score, "bundle_score": trial.bundle_score, "dcs": trial.dcs}
    return {"setting": str(trial.setting), **scores, **trial.leak.measures}
