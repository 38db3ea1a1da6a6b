"""One schedule, from the first start to the last release."""

from collections import Counter
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

from edgefl.harness.rehearsal.device import RehearsedDevice
from edgefl.harness.rehearsal.gateway import RehearsedGateway
from edgefl.harness.rehearsal.promise import BrokenPromise, Promise
from edgefl.harness.rehearsal.schedule import (
    Board,
    Schedule,
    Storm,
)
from edgefl.harness.rehearsal.world import Trace, World

# Once the faults stop. It allows for a device that left in silence, and every back-off.
MAX_RECOVERY_S = 3600.0
MAX_EVENTS = 50_000
TICK_S = 1.0
FIRST_SECURE_SEED = 1_000_000
FIRST_OPERATED_SEED = 2_000_000


class RehearsalResult(NamedTuple):
    """A rehearsal's final weights, and counts of its faults and its updates' fates."""

    weights_sha256: str
    events: int
    recovery_s: float
    faults: Counter[str]
    updates: Counter[str]


class Play:
    """One run of a schedule."""

    gateway_kind: type[RehearsedGateway] = RehearsedGateway
    device_kind: Callable[[Board, Any], RehearsedDevice] = RehearsedDevice

    def __init__(self, schedule: Schedule, random: Random, trace: Trace | None) -> None:
        self._world = World(schedule.storm, random, trace)
        self._promise = Promise(schedule.job)
        self._gateway = self.gateway_kind(schedule.job, self._world, self._promise)
        self._devices = [self.device_kind(board, self._gateway) for board in schedule.boards]
        self._gateway.devices = {device.name: device for device in self._devices}
        self._calm_at = schedule.storm.lasts_s
        self._moved_at, self._rounds = 0.0, 0
        self._ended = False

    def run(self) -> RehearsalResult:
        world, events = self._world, 0
        self._gateway.start()
        for device in self._devices:
            world.after(device.board.joins_at, device.start)
        world.after(0, self._tick)
        world.after(self._calm_at, self._calm)
        self._plan_mishap()
        while not self._ended:
            world.advance()
            events += 1
            overdue = events > MAX_EVENTS or world.now > self._calm_at + MAX_RECOVERY_S
            if overdue and not self._ended:
                raise BrokenPromise(self._unfinished())
        return RehearsalResult(
            self._promise.versions[-1].sha256.hex(),
            events,
            max(0.0, world.now - self._calm_at),
            world.faults,
            Counter(self._promise.fates.values()),
        )

    def _tick(self) -> None:
        world = self._world
        self._gateway.tick()
        for device in self._devices:
            device.tick()
        if not self._unfinished():
            self._ended = True
            for device in self._devices:
                if not device.retired:
                    self._promise.on_end(device.disk)
        if len(self._promise.versions) != self._rounds:
            self._moved_at, self._rounds = world.now, len(self._promise.versions)
        # Long waits pass in long strides.
        world.after(max(TICK_S, (world.now - self._moved_at) / 20), self._tick)

    def _unfinished(self) -> str:
        ended = all(device.disk.ending or device.retired for device in self._devices)
        return "" if ended else "the job does not end once the faults stop"

    def _calm(self) -> None:
        self._world.note("the faults stop")
        self._world.storm = Storm()
        for device in self._devices:
            if not device.board.stays:
                device.retired = True
                self._world.random.choice((device.kill, device.leave))(0)

    def _plan_mishap(self) -> None:
        if rate := self._world.storm.mishaps_per_s:
            self._world.after(self._world.random.expovariate(rate), self._mishap)

    def _mishap(self) -> None:
        world, gateway = self._world, self._gateway
        if world.now >= self._calm_at:
            return
        device = world.random.choice(self._devices)
        mishaps = [gateway.kill, gateway.cut, device.kill, device.cut, device.leave, device.pause]
        if world.storm.damages:
            mishaps += [device.corrupt_weights, device.lose_weights]
            mishaps += [device.lose_bundle, device.garble_update]
        mishap = world.random.choice(mishaps)
        world.faults[mishap.__name__] += 1
        world.note("fault:", mishap.__name__)
        mishap(min(0.1 + 60 * world.random.random() ** 3, self._calm_at - world.now))
        self._plan_mishap()
