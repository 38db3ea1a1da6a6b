"""The simulated clock and network, and what every party on them does."""

import heapq
import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

from edgefl.harness.rehearsal.promise import Promise
from edgefl.harness.rehearsal.schedule import Storm
from edgefl.wire.messages import Message

LATENCY_S = 0.02
MAX_OVERTAKEN_S = 20.0

Trace = Callable[[str], None]


class Crash(Exception):
    """A power failure between two actions."""


class InFlight(NamedTuple):
    """A message with the parts of its envelope that sessions depend on."""

    sender: str
    incarnation: int
    sequence: int
    message: Message


class World:
    """A discrete-event clock, and a network that applies a schedule's faults."""

    def __init__(self, storm: Storm, random: Random, trace: Trace | None) -> None:
        self.now = 0.0
        self.storm, self.random, self.trace = storm, random, trace
        self.faults: Counter[str] = Counter()
        self._agenda: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()
        self._lane_free_at: dict[object, float] = {}

    def after(self, delay_s: float, event: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self._agenda, (self.now + delay_s, next(self._order), event, arguments))

    def advance(self) -> None:
        self.now, _, event, arguments = heapq.heappop(self._agenda)
        event(*arguments)

    def note(self, *words: object) -> None:
        if self.trace:
            self.trace(f"{self.now:9.2f} {' '.join(map(str, words))}")

    def strikes(self, fault: str, chance: float) -> bool:
        if chance and self.random.random() < chance:
            self.faults[fault] += 1
            self.note("fault:", fault)
            return True
        return False

    def maybe_crash(self) -> None:
        if self.strikes("crash", self.storm.crash):
            raise Crash

    def carry(self, packet: InFlight, receive: Callable[[InFlight], None]) -> None:
        """Keeps each lane in order, as a broker does, unless a fault strikes."""
        storm, lane = self.storm, (packet.sender, receive)
        if self.strikes("lost", storm.lost):
            return
        due = self.now + LATENCY_S + storm.delay_s * self.random.random()
        due = self._lane_free_at[lane] = max(due, self._lane_free_at.get(lane, 0) + 1e-6)
        if self.strikes("reordered", storm.reordered):
            due += self._a_while()
        self.after(due - self.now, receive, packet)
        if self.strikes("repeated", storm.repeated):
            self.after(due - self.now + self._a_while(), receive, packet)

    def _a_while(self) -> float:
        return MAX_OVERTAKEN_S * self.random.random() ** 3


class Party(ABC):
    """A gateway or a device, which starts, loses its link, and crashes.

    `life` counts its starts. What an earlier life had planned never happens.
    """

    def __init__(self, name: str, world: World, promise: Promise) -> None:
        self.name, self.world, self.promise = name, world, promise
        self.running = False
        self.connected = True
        self.life = 0
        self.retired = False

    def start(self) -> None:
        if not (self.running or self.retired):
            self._note("starts")
            self.running = True
            self.life += 1
            self._boot()
            self._attempt(self._on_connected)

    def kill(self, down_s: float) -> None:
        if self.running:
            self._note("is down")
            self.running = False
            self.world.after(down_s, self.start)

    def cut(self, down_s: float) -> None:
        self._note("loses its link")
        self.connected = False
        self.world.after(down_s, self.restore)

    def restore(self) -> None:
        if not self.connected:
            self._note("has its link back")
            self.connected = True
            self._attempt(self._on_connected)

    def tick(self) -> None:
        self._attempt(self._on_tick)

    def receive(self, packet: InFlight) -> None:
        if self.running and self.connected:
            self._note("<-", packet.sender, packet.message)
            self._attempt(self._on_packet, packet)

    def _attempt(self, handle: Callable[..., None], *arguments: object) -> None:
        if self.running:
            try:
                handle(*arguments)
            except Crash:
                self.kill(self.world.random.uniform(0.1, 5))

    def _note(self, *words: object) -> None:
        self.world.note(self.name or "gateway", *words)

    @abstractmethod
    def _boot(self) -> None: ...

    @abstractmethod
    def _on_connected(self) -> None: ...

    @abstractmethod
    def _on_tick(self) -> None: ...

    @abstractmethod
    def _on_packet(self, packet: InFlight) -> None: ...
