"""`edgefl inspect`: what a job would make of a data file."""

import json
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from edgefl.console import AsJson, Overrides


def inspect(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A data file, or a folder.")],
    job: Annotated[Path | None, typer.Option(help="A job file. Without one, a guess.")] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Say how a file would be read, and what becomes of each column. It trains nothing."""
    from edgefl.job.file import load_job
    from edgefl_models.data.lines import shown
    from edgefl_models.resolving import resolve_task
    from edgefl_models.spec import ModelSpec

    given = load_job(job, overrides or ())
    spec = ModelSpec(
        data=given.data.settings(),
        model=given.model.settings(),
        train=given.train.settings(),
        input_kind="text",
        tables=given.tables,
    )
    task, profile = resolve_task(spec, Path(), file, quiet=True)  # it opens no package's file
    assert profile
    task.resolve_values(task.read(file))  # refuses a metric or labels that do not fit
    data = profile.data
    if as_json:
        keys = ("task", "inputs", "target", "window", "group", "missing", "categories")
        found = {key: getattr(data, key) for key in keys}
        found |= {key: getattr(profile, key) for key in ("time", "rows", "columns", "warnings")}
        print(json.dumps(msgspec.to_builtins(found)))
        return
    windows = f", in windows of {data.window}" if data.window else ""
    print(f"{file}: {profile.rows:,} rows, for the task {data.task}{windows}.")
    names = [shown(column.name)[1:-1] for column in profile.columns]
    width = max(map(len, names))
    for name, column in zip(names, profile.columns, strict=True):
        print(f"  {name:{width}}  {column.use}{column.reason and f', as {column.reason}'}")
    if profile.unit_rows:
        print(profile.left_out()[-1])
    for warning in profile.warnings:
        print(f"Warning: {warning}")
