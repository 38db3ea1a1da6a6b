"""Whether `edgefl audit` finds the leaks of real jobs, and none in its controls."""

import csv
import os
import random
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from benchmarks.pooled.learning import JOB, POOLS
from edgefl.audit.activations.findings import (
    INVERSIONS,
    DefenceTrial,
    PooledFindings,
    SplitFindings,
)
from edgefl.audit.activations.verdict import undefended
from edgefl.audit.federated import MEASURES
from edgefl.audit.findings import Findings
from edgefl.audit.running import run_audit
from edgefl.bench import Figures
from edgefl.bench.measuring import scratch_folder
from edgefl.bench.reference_jobs import reference_job
from edgefl.bench.workloads import write_csv
from edgefl.simulation.progress import Progress

ROWS = 1000
OVERFITTED = "rounds=8 simulate.devices=4 model.width=64 model.layers=1 train.lr=0.003"
OF_UPDATES = ("tokens", "labels")
MAX_AUC_OF_A_SUM = 0.6

MIN_RECOVERY = 0.8
MAX_FROM_SHUFFLED = 0.05
MAX_SECONDS = 660


def measure_federated(data_dir: Path | None) -> Figures:
    """Whether the audit finds the leaks of a job that learns a few rows by heart.

    Under secure aggregation it should find none in the updates.
    """
    job = reference_job("intents-scratch", data_dir, *OVERFITTED.split())
    with Path(str(job.data.train)).open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    with scratch_folder() as folder:
        write_csv(few := folder / "train.csv", [header, *random.Random(0).sample(rows, ROWS)])
        job = replace(job, data=replace(job.data, train=str(few)))
        findings = run_audit(job, Progress(job.rounds, quiet=True))
    assert isinstance(findings, Findings)
    unprotected = [result for result in findings.results if result.defence == "none"]
    found = [result for result in unprotected if result.leaks and result.control <= result.chance]
    summed = [r for r in findings.results if r.defence == "secure-sum" and r.measure in OF_UPDATES]
    hidden = [result for result in summed if result.auc <= MAX_AUC_OF_A_SUM]
    met = len(found) == len(MEASURES) and len(hidden) == len(OF_UPDATES)
    return {"met": met, "results": msgspec.to_builtins(findings.results)}


def measure_split(data_dir: Path | None) -> Figures:
    """MiniLM, cut after one layer. `met` leaves the defences out: none need be cheap."""
    job = reference_job("intents-minilm", data_dir, "method=split")
    started, cpu_before = time.monotonic(), sum(os.times()[:4])
    findings = run_audit(job, Progress(job.rounds))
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


def measure_pooled(data_dir: Path | None) -> Figures:
    """What a host recovers of another device's text. `met` says that the measure works."""
    job = reference_job(JOB, data_dir, *POOLS["pooled"])
    findings = run_audit(job, Progress(job.rounds))
    assert isinstance(findings, PooledFindings)
    results = findings.results
    found, blind = max(r.recovery for r in results), max(r.control or 0 for r in results)
    return {"met": found >= MIN_RECOVERY and blind <= MAX_FROM_SHUFFLED, "results": results}
