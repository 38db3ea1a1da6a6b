"""`edgefl audit`."""

import signal
import tempfile
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from edgefl.commands.console import Overrides
from edgefl_models.errors import EdgeflError
from edgefl_models.files import write_file

FILES = ("audit.json", "audit.html")


def audit(
    job: Annotated[Path, typer.Argument(metavar="JOB", help="A job file that names its data.")],
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option(help="Where the findings go.")] = Path("edgefl-out"),
) -> None:
    """Measure what a job exposes of its own data, under each defence."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that copies of rows are removed
    from edgefl.harness.progress import Progress
    from edgefl.job_file import load_job

    settings = load_job(job, overrides or ())
    if not settings.data.train:
        raise EdgeflError(f"{job} names no training data. Add --set data.train=FILE.")
    _check_output(out)
    from edgefl.privacy.audit.auditing import run_audit
    from edgefl.privacy.audit.page import render_audit, summary

    findings = run_audit(settings, Progress(settings.rounds))
    record = msgspec.json.format(msgspec.json.encode(findings)) + b"\n"
    page = render_audit(findings).encode()
    out.mkdir(parents=True, exist_ok=True)
    for name, content in zip(FILES, (record, page), strict=True):
        write_file(out / name, content)
    print(f"{summary(findings)}\nReport: {out / FILES[1]}")


def _check_output(out: Path) -> None:
    """Before the training, which a bad folder must not waste."""
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise EdgeflError(f"{nearest} is a file. --out must name a folder.")
    tempfile.TemporaryFile(dir=nearest).close()
