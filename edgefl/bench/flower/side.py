"""What both sides are given, and what is read from each."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Protocol

from edgefl.harness.metered_link import LinkSpeed, MeteredLink
from edgefl.simulation.preparation import Prepared
from edgefl_models.errors import EdgeflError
from edgefl_models.weights import Weights

PATIENCE_S = 900.0


class Contest(NamedTuple):
    """Without a `line`, devices reach their server directly, and no bytes are counted."""

    prepared: Prepared
    line: LinkSpeed | None
    trains: bool = True


class Mark(NamedTuple):
    """The moment when the server has a round's model. Both count from the devices' start."""

    round: int
    seconds: float
    up_bytes: int
    down_bytes: int


class Side(Protocol):
    def marks(self) -> Iterator[Mark]:
        """Starts the devices, and yields each round as it ends."""

    def weights(self, round_number: int) -> Weights:
        """To be asked for every round, in order."""

    def server_peak_mb(self) -> float: ...


class Meter:
    """The devices' links, and the clock."""

    def __init__(self, contest: Contest, server_port: int, stack: ExitStack) -> None:
        names, line = [share.name for share in contest.prepared.shares], contest.line
        self._links = [stack.enter_context(MeteredLink(server_port, line)) for _ in names if line]
        ports = [link.port for link in self._links] or [server_port] * len(names)
        self.ports = dict(zip(names, ports, strict=True))
        self.start()

    def start(self) -> None:
        self._started_at = time.time()

    def change_line(self, line: LinkSpeed) -> None:
        for link in self._links:
            link.up.line = link.down.line = line

    def mark(self, round_number: int, moment: float) -> Mark:
        up = sum(link.up.bytes_by(moment) for link in self._links)
        down = sum(link.down.bytes_by(moment) for link in self._links)
        return Mark(round_number, moment - self._started_at, up, down)


def wait_until(condition: Callable[[], object], log: Path) -> None:
    """`condition` does its own waiting."""
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            ending = "\n".join(log.read_text(errors="replace").splitlines()[-10:])
            raise EdgeflError(f"Nothing happened for {PATIENCE_S:g} s. {log.name} ends:\n{ending}")
