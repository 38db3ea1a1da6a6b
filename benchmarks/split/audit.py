"""A default audit of `intents-minilm` as a split job, cut after one layer."""

import os
import time
from pathlib import Path

from edgefl.audit.activations.auditing import audit_activations
from edgefl.audit.activations.findings import INVERSIONS, DefenceTrial, SplitFindings
from edgefl.audit.activations.verdict import undefended
from edgefl.bench.reference_jobs import Figures, reference_job
from edgefl.simulation.progress import Progress

MIN_RECOVERY = 0.8
MAX_FROM_SHUFFLED = 0.05
MAX_SECONDS = 660


def measure_audit(data_dir: Path | None) -> Figures:
    """`met` leaves the defences out: that none is cheap is a finding too."""
    job = reference_job("intents-minilm", data_dir, "method=split")
    started, cpu_before = time.monotonic(), sum(os.times()[:4])
    findings = audit_activations(job, Progress(job.rounds))
    seconds, cpu_seconds = time.monotonic() - started, sum(os.times()[:4]) - cpu_before
    assert isinstance(findings, SplitFindings)
    leak = undefended(findings.confirmed).leak
    shuffled = max(leak.controls[name] for name in INVERSIONS)
    works = leak.recovery >= MIN_RECOVERY and shuffled <= MAX_FROM_SHUFFLED
    return {
        "met": works and seconds <= MAX_SECONDS,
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


def _figures(trial: DefenceTrial) -> Figures:
    scores = {"score": trial.score, "bundle_score": trial.bundle_score, "dcs": trial.dcs}
    return {"setting": str(trial.setting), **scores, **trial.leak.measures}
