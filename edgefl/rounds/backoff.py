"""When to try again."""

import math
from collections.abc import Callable
from random import Random


class Backoff:
    """A timer whose delay doubles each time it fires. Jitter keeps a fleet from trying in step.

    `slack_s` is added to every delay, for the time that an answer is known to take.
    """

    def __init__(
        self, first_s: float, last_s: float, random: Random, slack_s: Callable[[], float] = float
    ) -> None:
        self._slack_s = slack_s
        self._first_s, self._last_s, self._random = first_s, last_s, random
        self._delay_s = first_s
        self._due = math.inf

    def restart(self, now: float, after_s: float | None = None) -> None:
        self._delay_s = after_s or self._first_s
        self._due = now + self._slack_s() + (self._first_s if after_s is None else after_s)

    def run_while(self, needed: bool, now: float) -> None:
        if not needed:
            self._due = math.inf
        elif self._due == math.inf:
            self.restart(now)

    def hasten(self, due: float) -> None:
        self._delay_s, self._due = self._first_s, min(self._due, due)

    def postpone(self, now: float) -> None:
        """For a sign of progress. The delay shrinks, or a long lossy transfer would crawl."""
        if self._due != math.inf:
            self._delay_s = max(self._first_s, self._delay_s / 2)
            self._due = now + self._slack_s() + self._delay_s

    def fires(self, now: float) -> bool:
        if now < self._due:
            return False
        self._delay_s = min(2 * self._delay_s, self._last_s)
        self._due = now + self._slack_s() + self._delay_s * self._random.uniform(0.5, 1)
        return True
