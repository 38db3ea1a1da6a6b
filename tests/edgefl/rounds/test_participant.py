import itertools
from random import Random

import numpy as np
import pytest
from msgspec import structs

from edgefl.harness.rehearsal.toy import SIZE, STRATEGY, train
from edgefl.rounds.backoff import Backoff
from edgefl.rounds.device_state import DeviceState, LastRelease, Pause, SavePending, Tell, Train
from edgefl.rounds.participant import Participant
from edgefl.wire.messages import Call, Notice, Step, Steps, Verdict, Version, Want
from edgefl_models.weights import weights_sha256

FIRST = Version(0, weights_sha256(STRATEGY.first_weights()))
serials = itertools.count(1)


def notice(verdict=None, call=None, answers=10**6):
    return Notice(next(serials), answers, False, FIRST, None, call, verdict)


@pytest.fixture
def device():
    state = DeviceState(FIRST, STRATEGY.first_weights(), {}, None, LastRelease())
    rules = Participant(STRATEGY, state, Random(0))
    rules.on_capacity(10, "", None, 0)
    return rules


def contribute(device):
    (order,) = device.on_message(notice(call=Call(FIRST, b"")), 0)
    return device.on_trained(order.contribution(STRATEGY, train(order.weights, "a", 1), 10, 1.0), 0)


def test_update_is_saved_before_it_is_sent(device):
    assert [type(action) for action in contribute(device)] == [SavePending, Tell]


def test_update_is_sent_again_only_on_a_fresh_word_that_it_is_missing(device):
    update = contribute(device)[0].pending
    missing = Verdict(update.id, "missing")
    assert device.on_message(notice(missing, answers=0), 1) == []
    (question,) = device.on_tick(60)
    answers = question.message.serial
    assert device.on_message(notice(missing, answers=answers), 60) == [Tell(update)]
    assert device.on_message(notice(missing, answers=answers), 60) == []


def test_late_update_goes_back_into_the_residual_once(device):
    update = contribute(device)[0].pending
    late = Verdict(update.id, "late")
    (saved,) = device.on_message(notice(late), 1)
    learned = train(STRATEGY.first_weights(), "a", 1)["w"]
    assert saved.pending is None and np.allclose(saved.memory["w"], learned, atol=0.01)
    assert device.on_message(notice(late), 2) == []


def test_step_that_fails_its_hash_is_not_kept_and_a_snapshot_is_asked_for(device):
    wrong = Step(FIRST.sha256, Version(1, bytes(32)), bytes(SIZE))
    assert device.on_message(Steps((wrong,), None), 0) == []
    assert device.on_message(notice(), 1) == [Tell(Want(None, 0))]
    assert device.state.version == FIRST


def test_paused_device_does_not_train(device):
    device.on_capacity(10, "", Pause("hot"), 0)
    assert device.on_message(notice(call=Call(FIRST, b"")), 1) == []
    device.on_capacity(10, "", None, 2)
    assert isinstance(device.on_message(notice(call=Call(FIRST, b"")), 3)[0], Train)


def test_idle_device_sends_only_a_heartbeat_every_ten_minutes(device):
    device.on_message(notice(), 0)
    assert sum(len(device.on_tick(second)) for second in range(3601)) == 6


def test_backoff_grows_with_jitter_and_shrinks_with_progress():
    def firings(seed):
        backoff = Backoff(2, 600, Random(seed))
        backoff.restart(0)
        return backoff, [second for second in range(3000) if backoff.fires(second)]

    backoff, times = firings(0)
    assert times[0] == 2 and 300 <= times[-1] - times[-2] <= 601 and times != firings(1)[1]
    for _ in range(10):
        backoff.postpone(3000)
    assert not backoff.fires(3001) and backoff.fires(3002)


def test_device_waits_out_the_gateways_backlog_before_it_asks(device):
    (order,) = device.on_message(structs.replace(notice(call=Call(FIRST, b"")), backlog_s=10), 0)
    device.on_trained(order.contribution(STRATEGY, train(order.weights, "a", 1), 10, 1.0), 0)
    assert not any(told.message.ask for told in device.on_tick(11))
    assert any(told.message.ask for told in device.on_tick(12))
