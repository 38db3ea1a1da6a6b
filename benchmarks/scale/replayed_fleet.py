"""A real gateway, and devices that send it recorded updates."""

import sys
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from edgefl.job import Job
from edgefl.simulation.fleet import Fleet
from edgefl.simulation.settings import SimulateSettings

DEVICES_TO_A_PROCESS = 250  # paho's `select` fails at about 336


class ReplayedFleet(Fleet):
    """A fleet of Replayers, all needed in each round. Write the recordings before they start."""

    def __init__(
        self, folder: Path, job: Job, broker: str, recordings: Sequence[Path], sample: Path
    ) -> None:
        size = len(recordings)
        workers = SimulateSettings.of(job).workers or -(-size // DEVICES_TO_A_PROCESS)
        job = replace(
            job,
            round=replace(job.round, quorum=size, release_every=job.rounds),
            release=replace(job.release, canaries=0),
        ).with_table(replace(SimulateSettings.of(job), workers=workers))
        data = {f"device-{number}": file for number, file in enumerate(recordings)}
        super().__init__(folder, job, broker, data, sample=sample)

    def start_replaying(self) -> None:
        replayer = [sys.executable, "-m", f"{__package__}.replay", str(self.folder / "job.toml")]
        for worker in range(self.worker_count):
            self.start_worker(worker, [*replayer, str(self.package.folder)])
