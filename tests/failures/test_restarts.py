import signal

import pytest

from deployment import finish, wait_for

DIE_AT_SYNC = """
import itertools, os, signal
sync, calls = os.fsync, itertools.count(1)
os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == {} else sync(file)
"""
SHIFT_CLOCK = """
import time
real, shift = time.time, {} - time.time()
time.time = lambda: real() + shift
time.time_ns = lambda: int(1e9 * time.time())
"""


def test_unsent_update_is_sent_from_disk_after_a_reboot(scene, template, link):
    scene.found(template)
    scene.enrol("a", "--broker", link.url)
    device = scene.start_gated("a")
    scene.train_until("a", 1)
    link.cut()
    scene.allow("a", 2)
    wait_for(lambda: scene.status("a")["pending"])
    device.kill()
    link.restore()
    assert scene.status()["round"] == 1
    scene.start_device("a", trains=False)
    wait_for(lambda: not scene.status("a")["pending"])
    assert scene.status()["round"] == 2


def test_gateway_killed_while_saving_opens_at_the_last_commit(scene, template, unbroken):
    gateway = scene.found(template)
    scene.enrol("a")
    scene.start_gated("a")
    scene.train_until("a", 2)
    gateway.kill()
    committed = scene.status()["weights_sha256"]
    scene.allow("a")
    # A commit syncs two tensor files, and their folder after each.
    for sync in range(1, 5):
        doomed = scene.start_after(
            DIE_AT_SYNC.format(sync), "doomed", "gateway", "run", scene.gateway
        )
        assert doomed.process.wait(120) == -signal.SIGKILL
        assert scene.status()["weights_sha256"] == committed
    scene.start_gateway()
    assert scene.final_weights("a") == unbroken


@pytest.mark.slow
def test_sigterm_stops_both_cleanly_and_the_job_ends_as_if_unbroken(scene, template, unbroken):
    gateway = scene.found(template)
    scene.enrol("a")
    device = scene.start_gated("a")
    scene.train_until("a", 3)
    device.process.terminate()
    assert "Stopped after round 3." in finish(device)
    wait_for(lambda: scene.state_of("a") == "stopped")
    gateway.process.terminate()
    assert "Stopped after round 3." in finish(gateway)
    scene.start_device("a")
    scene.start_gateway()
    assert scene.final_weights("a") == unbroken


@pytest.mark.slow
def test_device_whose_clock_says_1970_or_next_year_is_heard(scene, template, unbroken):
    scene.found(template)
    scene.enrol("a")
    device = scene.start_gated("a", prelude=SHIFT_CLOCK.format("time.time() + 400 * 86_400"))
    scene.train_until("a", 3)
    device.kill()
    scene.allow("a")
    scene.start_gated("a", prelude=SHIFT_CLOCK.format(0))
    assert scene.final_weights("a") == unbroken
