"""`edgefl audit`."""

import signal
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from edgefl.console import Overrides
from edgefl_models.errors import EdgeflError
from edgefl_models.files import write_file

if TYPE_CHECKING:
    from edgefl.job import Job

MAX_MINUTES = 10_000
FILES = ("audit.json", "audit.html")


def audit(
    job: Annotated[Path, typer.Argument(metavar="JOB", help="A job file that names its data.")],
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option(help="Where the findings go.")] = Path("edgefl-out"),
    minutes: Annotated[
        float | None,
        typer.Option(help="For activations: about how long to take on two cores. Default: 10."),
    ] = None,
    defences: Annotated[
        list[str] | None,
        typer.Option("--defence", metavar="NAME", help="For a split job: try only these."),
    ] = None,
) -> None:
    """Measure what a job exposes of its own data, under each defence."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that copies of rows are removed
    from edgefl.job.file import load_job

    settings = load_job(job, overrides or ())
    if not settings.data.train:
        raise EdgeflError(f"{job} names no training data. Add --set data.train=FILE.")
    _check_options(settings, minutes, defences or [])
    _check_output(out)
    findings, page, summary = _run(settings, minutes, defences or [])
    record = msgspec.json.format(msgspec.json.encode(findings)) + b"\n"
    out.mkdir(parents=True, exist_ok=True)
    for name, content in zip(FILES, (record, page.encode()), strict=True):
        write_file(out / name, content)
    print(f"{summary}\nReport: {out / FILES[1]}")


def _run(job: "Job", minutes: float | None, defences: list[str]) -> tuple[object, str, str]:
    """The findings, their page and their summary."""
    from edgefl.simulation.progress import Progress

    if job.splits_model or job.pools_experts:
        from edgefl.audit.activations import page
        from edgefl.audit.activations.auditing import audit_activations

        found = audit_activations(job, Progress(job.rounds), minutes, defences)
        return found, page.render_audit(found), page.summary(found)
    from edgefl.audit.auditing import run_audit
    from edgefl.audit.page import render_audit, summary

    findings = run_audit(job, Progress(job.rounds))
    return findings, render_audit(findings), summary(findings)


def _check_options(job: "Job", minutes: float | None, defences: list[str]) -> None:
    from edgefl.methods.split.defences.catalogue import DEFENCES

    if defences and not job.splits_model:
        raise EdgeflError('--defence is for method "split". Leave it out.')
    for name in defences:
        if name not in DEFENCES:
            raise EdgeflError(f'--defence is "{name}". Choose from: {", ".join(DEFENCES)}.')
    if minutes is not None and not (job.splits_model or job.pools_experts):
        raise EdgeflError('--minutes is for methods "split" and "pooled-experts". Leave it out.')
    if minutes is not None and not 0 < minutes <= MAX_MINUTES:
        raise EdgeflError(f"--minutes is {minutes:g}. Give more than 0, up to {MAX_MINUTES:,}.")


def _check_output(out: Path) -> None:
    """Before the training, which a bad folder must not waste."""
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise EdgeflError(f"{nearest} is a file. --out must name a folder.")
    tempfile.TemporaryFile(dir=nearest).close()
