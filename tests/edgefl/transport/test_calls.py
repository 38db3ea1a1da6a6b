import heapq
import itertools
import random

import pytest

from edgefl.transport.calls.callee import Callee, Incoming
from edgefl.transport.calls.caller import Caller, Failure
from edgefl.transport.calls.frames import SLICE_BYTES, TO_CALLEE, Part, Reassembly, Request
from edgefl.wire.errors import Dropped

MAX_BYTES, PATIENCE_S = 100 * SLICE_BYTES, 20


class Pair:
    """A caller and a callee that reverses each request, on a link and a clock of their own."""

    def __init__(self, seed=0, delays=lambda frame: [0.01], work_s=0.0):
        self.draw, self.delays, self.work_s = random.Random(seed), delays, work_s
        self.caller = Caller(self.token, MAX_BYTES, PATIENCE_S)
        self.restart_callee()
        self.now, self.carried_out, self.sent = 0.0, [], []
        self._flying, self._order = [], itertools.count()

    def token(self):
        return self.draw.randbytes(16)

    def restart_callee(self):
        self.callee = Callee(self.token, MAX_BYTES)

    def send(self, items):
        for item in items:
            self.sent.append(item)
            for delay in [self.work_s] if isinstance(item, Incoming) else self.delays(item):
                heapq.heappush(self._flying, (self.now + delay, next(self._order), item))

    def step(self):
        self.now += 0.05
        while self._flying and self._flying[0][0] <= self.now:
            item = heapq.heappop(self._flying)[2]
            if isinstance(item, Incoming):
                self.carried_out.append(item.request)
                self.send(self.callee.on_done(item, item.request[::-1]))
            elif isinstance(item, TO_CALLEE):
                self.send(self.callee.on_frame(item))
            else:
                self.send(self.caller.on_frame(item, self.now))
        self.send(self.caller.on_tick(self.now))

    def call(self, request):
        self.send(self.caller.start(request, self.now))
        while self.caller.outcome is None:
            assert self.now < 10_000
            self.step()
        return self.caller.outcome


@pytest.mark.parametrize("seed", range(20))
def test_a_call_is_carried_out_once_whatever_the_link_loses_repeats_or_reorders(seed):
    draw = random.Random(seed)
    pair = Pair(seed, lambda _: [draw.random() for _ in range(draw.choice([0, 1, 1, 1, 2]))])
    sizes = [0, 9, 9, SLICE_BYTES, SLICE_BYTES + 1, 5 * SLICE_BYTES]
    requests = [draw.randbytes(size) for size in sizes]
    assert [pair.call(request) for request in requests] == [each[::-1] for each in requests]
    assert pair.carried_out == requests


@pytest.mark.parametrize("restarted", [False, True])
def test_a_recording_of_earlier_calls_does_nothing(restarted):
    pair = Pair()
    pair.call(b"step"), pair.call(b"step again")
    if restarted:
        pair.restart_callee()
    pair.send([frame for frame in pair.sent if isinstance(frame, TO_CALLEE)])
    for _ in range(10):
        pair.step()
    assert pair.carried_out == [b"step", b"step again"]


def test_a_restarted_callee_fails_one_call_and_takes_the_next():
    pair = Pair()
    pair.call(b"one")
    pair.restart_callee()
    assert (pair.call(b"two"), pair.call(b"three")) == (Failure.FORGOTTEN, b"eerht")
    assert pair.carried_out == [b"one", b"three"]


@pytest.mark.parametrize("lost", [object, Part, Request])
def test_a_call_that_cannot_get_through_ends(lost):
    pair = Pair(delays=lambda frame: [] if isinstance(frame, lost) else [0.01])
    assert pair.call(b"hello") is Failure.SILENT


def test_slow_work_on_a_slow_link_outlasts_the_patience_and_sends_nothing_twice():
    free_at = {True: 0.0, False: 0.0}

    def delays(frame):
        way = isinstance(frame, TO_CALLEE)
        free_at[way] = max(free_at[way], pair.now) + (2 if isinstance(frame, Part) else 0)
        return [free_at[way] - pair.now + 1]

    pair, request = Pair(delays=delays, work_s=3 * PATIENCE_S), bytes(30 * SLICE_BYTES)
    assert pair.call(request) == request
    assert sum(isinstance(frame, Part) for frame in pair.sent) == 60


@pytest.mark.parametrize(
    ("size", "index", "content", "cause"),
    [(MAX_BYTES + 1, 0, b"", "of at most"), (3, 1, b"", "not fit"), (3, 0, b"four", "not fit")],
)
def test_a_part_that_does_not_fit_is_dropped(size, index, content, cause):
    with pytest.raises(Dropped, match=cause):
        Reassembly(MAX_BYTES).add(Request(b"", 1, size, index, content))
