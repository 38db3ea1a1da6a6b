"""Whether the audit finds the leaks of a job that learns a few of CLINC150's rows by heart."""

import csv
import random
import tempfile
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edgefl.audit.auditing import MEASURES, run_audit
from edgefl.bench.reference_jobs import Figures, reference_job
from edgefl.simulation.progress import Progress

ROWS = 1000
OVERFITTED = "rounds=8 simulate.devices=4 model.width=64 model.layers=1 train.lr=0.003"


def measure_audit(data_dir: Path | None) -> Figures:
    job = reference_job("intents-scratch", data_dir, *OVERFITTED.split())
    with Path(str(job.data.train)).open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    with tempfile.TemporaryDirectory(prefix="edgefl-bench-") as folder:
        few = Path(folder, "train.csv")
        with few.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *random.Random(0).sample(rows, ROWS)])
        job = replace(job, data=replace(job.data, train=str(few)))
        findings = run_audit(job, Progress(job.rounds, quiet=True))
    unprotected = [result for result in findings.results if result.defence == "none"]
    found = [result for result in unprotected if result.leaks and result.control <= result.chance]
    return {"met": len(found) == len(MEASURES), "results": msgspec.to_builtins(findings.results)}
