"""Accepts each sequence number once, in any order."""

import heapq

from edgefl.wire.errors import Dropped

WINDOW = 128


class ReplayWindow:
    """The sequence numbers that have been seen."""

    def __init__(self, floor: int = 0) -> None:
        self.floor = floor
        self._recent: list[int] = []

    @property
    def highest(self) -> int:
        return max(self._recent, default=self.floor)

    def admit(self, sequence: int) -> None:
        if sequence <= self.floor or sequence in self._recent:
            raise Dropped("replayed", f"message {sequence} came before, or is too old")
        heapq.heappush(self._recent, sequence)
        if len(self._recent) > WINDOW:
            self.floor = heapq.heappop(self._recent)
