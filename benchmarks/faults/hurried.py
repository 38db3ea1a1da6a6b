"""Runs an edgefl command whose clock goes SPEED times faster once it gets SIGUSR1."""

import math
import runpy
import signal
import time

SPEED = 600
TICK_S = 0.005


class Clock:
    """A stand-in for `time.monotonic` that can be sped up."""

    def __init__(self) -> None:
        self._real = time.monotonic
        self._hurried_at = math.inf

    def hurry(self, *_: object) -> None:
        from edgefl.transport import events

        events.TICK_S, self._hurried_at = TICK_S, self._real()

    def now(self) -> float:
        real = self._real()
        return real + (SPEED - 1) * max(0.0, real - self._hurried_at)


if __name__ == "__main__":
    clock = Clock()
    time.monotonic = clock.now
    signal.signal(signal.SIGUSR1, clock.hurry)
    runpy.run_module("edgefl", run_name="__main__")
