"""The clock and the network."""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

from edgefl.harness.rehearsal.schedule import Storm
from edgefl.wire.messages import Message

LATENCY_S = 0.02
MAX_OVERTAKEN_S = 20.0

Trace = Callable[[str], None]


class Crash(Exception):
    """The power fails between two actions."""


class Letter(NamedTuple):
    """A message with the parts of its envelope that sessions depend on."""

    sender: str
    incarnation: int
    sequence: int
    message: Message


class World:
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

    def carry(self, letter: Letter, receive: Callable[[Letter], None]) -> None:
        """Keeps each lane in order, as a broker does, unless a fault strikes."""
        storm, lane = self.storm, (letter.sender, receive)
        if self.strikes("lost", storm.lost):
            return
        due = self.now + LATENCY_S + storm.delay_s * self.random.random()
        due = self._lane_free_at[lane] = max(due, self._lane_free_at.get(lane, 0) + 1e-6)
        if self.strikes("reordered", storm.reordered):
            due += self._a_while()
        self.after(due - self.now, receive, letter)
        if self.strikes("repeated", storm.repeated):
            self.after(due - self.now + self._a_while(), receive, letter)

    def _a_while(self) -> float:
        return MAX_OVERTAKEN_S * self.random.random() ** 3
