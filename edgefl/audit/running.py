"""Picks the audit that suits a job, and writes what it finds."""

import tempfile
from pathlib import Path

import msgspec

from edgefl.job import Job
from edgefl_models.errors import EdgeflError
from edgefl_models.files import write_file

MAX_MINUTES = 10_000
SEND_ACTIVATIONS = ("split", "pooled-experts")
FILES = ("audit.json", "audit.html")


def write_audit(job: Job, out: Path, minutes: float | None, defences: list[str]) -> str:
    """Returns a summary."""
    _check_options(job, minutes, defences)
    _check_output(out)
    findings, page, summary = _run(job, minutes, defences)
    record = msgspec.json.format(msgspec.json.encode(findings)) + b"\n"
    out.mkdir(parents=True, exist_ok=True)
    for name, content in zip(FILES, (record, page.encode()), strict=True):
        write_file(out / name, content)
    return summary


def _run(job: Job, minutes: float | None, defences: list[str]) -> tuple[object, str, str]:
    """The findings, their page and their summary."""
    from edgefl.simulation.progress import Progress

    if job.method in SEND_ACTIVATIONS:
        from edgefl.audit.activations import page
        from edgefl.audit.activations.auditing import audit_activations

        found = audit_activations(job, Progress(job.rounds), minutes, defences)
        return found, page.render_audit(found), page.summary(found)
    from edgefl.audit.auditing import run_audit
    from edgefl.audit.page import render_audit, summary

    findings = run_audit(job, Progress(job.rounds))
    return findings, render_audit(findings), summary(findings)


def _check_options(job: Job, minutes: float | None, defences: list[str]) -> None:
    from edgefl.methods.split.defences.catalogue import DEFENCES

    if defences and job.method != "split":
        raise EdgeflError('--defence is for method "split". Leave it out.')
    for name in defences:
        if name not in DEFENCES:
            raise EdgeflError(f'--defence is "{name}". Choose from: {", ".join(DEFENCES)}.')
    if minutes is not None and job.method not in SEND_ACTIVATIONS:
        raise EdgeflError('--minutes is for methods "split" and "pooled-experts". Leave it out.')
    if minutes is not None and not 0 < minutes <= MAX_MINUTES:
        raise EdgeflError(f"--minutes is {minutes:g}. Give more than 0, up to {MAX_MINUTES:,}.")


def _check_output(out: Path) -> None:
    """Before the training, which a bad folder must not waste."""
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise EdgeflError(f"{nearest} is a file. --out must name a folder.")
    tempfile.TemporaryFile(dir=nearest).close()
