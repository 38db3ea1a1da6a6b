"""A root, its regional gateways and their devices, as real processes on this machine."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from edgefl.harness.processes import Child
from edgefl.job import Job
from edgefl.simulation.fleet import EDGEFL, Fleet, Record, edgefl
from edgefl_models.errors import EdgeflError


class RegionalFleet(Fleet):
    """A fleet whose devices reach a root gateway through regional ones.

    `gateway` and `records` are the root's, whose job counts regions where it counts devices.
    `regions` names the devices of each. A region waits for all of them in every round.
    """

    def __init__(
        self,
        folder: Path,
        job: Job,
        broker: str,
        data: Mapping[str, Path],
        regions: Mapping[str, Sequence[str]],
        *,
        sample: Path | None = None,
    ) -> None:
        super().__init__(folder, job, broker, data, sample=sample)
        self.regions = regions
        self.regional_gateways: dict[str, Child] = {}

    def _start_all(self) -> None:
        super()._start_all()
        for region in self.regions:
            self.start_region(region)

    def __exit__(self, *_: object) -> None:
        for child in self.regional_gateways.values():
            child.kill()
        super().__exit__()

    def start_region(self, region: str) -> None:
        """Kills the one before, if it still runs."""
        if region in self.regional_gateways:
            self.regional_gateways[region].kill()
        command = [*EDGEFL, "gateway", "run", str(self.folder / region)]
        self.regional_gateways[region] = Child(command, log=self.folder / f"{region}.log")

    def poll(self, wait_s: float = 0.1) -> list[Record]:
        for region, child in self.regional_gateways.items():
            if child.process.poll():
                raise EdgeflError(f"{region} ended by itself:\n{child.last_words()}")
        return super().poll(wait_s)

    def _invite(self) -> list[str]:
        self.start_gateway()
        tokens: dict[str, str] = {}
        from_root = edgefl("gateway", "invite", self.gateway_folder, *self.regions).split()
        for (region, names), token in zip(self.regions.items(), from_root, strict=True):
            folder, quorum = self.folder / region, f"--set=round.quorum={len(names)}"
            edgefl("gateway", "init", folder, "--root", token, "--broker", self._broker, quorum)
            invited = edgefl("gateway", "invite", folder, "--", *names).split()
            tokens.update(zip(names, invited, strict=True))
        return [tokens[name] for name in self.names]
