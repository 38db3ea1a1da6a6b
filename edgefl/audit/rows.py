"""Divides a job's data for an audit."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from edgefl.harness.faults import Faults
from edgefl.job import Job
from edgefl.simulation.preparation import prepare
from edgefl.simulation.settings import ByzantineDevices, SimulateSettings
from edgefl_models.data import Share, hold_out
from edgefl_models.errors import EdgeflError


class Rows(NamedTuple):
    """An audit's files. `sample` is members and outsiders, so the vocabulary favours neither."""

    sample: Path
    members: Path
    outsiders: Path
    test: Path
    shares: list[Share]


def divide(job: Job, folder: Path, note: Callable[[str], None]) -> tuple[Job, Rows]:
    """The job comes back with its task and columns resolved."""
    job = replace(
        job,
        round=replace(job.round, new_rows=None, buffer=None),
        privacy=replace(job.privacy, secure_sum=False),
    ).with_table(replace(SimulateSettings.of(job), faults=Faults(), bad=ByzantineDevices()))
    whole = prepare(job, folder / "whole", note)
    data = whole.job.data
    if whole.test.samefile(whole.train):
        raise EdgeflError(
            f"{whole.train} is both the training and the test data, and the audit's control "
            "needs other rows. Leave data.test and data.validation out."
        )
    (folder / "split").mkdir()
    try:
        members, outsiders = hold_out(whole.train, data.settings(), folder / "split", job.seed + 1)
    except EdgeflError as error:
        raise EdgeflError(
            f"{job.data.train} has too few rows for the audit to keep some from the fleet. "
            "Add rows."
        ) from error
    partitioned = replace(job, data=replace(data, train=str(members), test=str(whole.test)))
    shares = prepare(partitioned, folder / "members", lambda _: None).shares
    return whole.job, Rows(whole.train, members, outsiders, whole.test, shares)
