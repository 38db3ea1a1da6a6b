"""Whatever goes wrong on a device, its text stays there."""

import errno
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from deployment import wait_for
from edgefl import Device, EdgeflError
from edgefl.transport.endpoint import Endpoint
from edgefl.wire.disclosure import Public, disclosed
from edgefl_models.plugins import MissingPlugin

SECRET = "zanzibar"


def raising(error, cause=None):
    def fail(*_, **__):
        raise error from cause

    return fail


def broken_plugin():
    cause = ImportError(f"/home/{SECRET}/plugin.py")
    return raising(MissingPlugin(f"it fails to load: {cause!r}"), cause)


DISK_FULL = OSError(errno.ENOSPC, "No space left on device", f"/{SECRET}")
TRAINING = "edgefl.roles.device.DeviceRole.train"
# What is replaced, by what, and the words that the gateway gets.
FAILURES = [
    (TRAINING, raising(EdgeflError(f'label "{SECRET}" is odd')), "it cannot train"),
    (TRAINING, raising(DISK_FULL), "its disk is full"),
    ("edgefl_device.agent.job_in", broken_plugin(), "a plugin that the job needs fails"),
    ("edgefl_device.member.install", raising(DISK_FULL), "ended with an error: its disk is full"),
    ("edgefl_device.installing.write_bundle", raising(EdgeflError(SECRET)), "was refused"),
    ("edgefl.rounds.participant.Participant.problem", f"a method's own {SECRET}", "has a problem"),
]
BAD_ROWS = [
    (f"x,{SECRET},side\n1,2,north\n", 'no column "y"'),
    ("x,y,side\n" + f"1,2,{SECRET}\n" * 9, "no usable example"),
    ("x,y,side\n" + f"1,{SECRET},north\n" * 9, "its data"),
]


def test_only_a_cut_leaves_a_text_public():
    text = Public("the disk is full")
    assert disclosed(text[:8]) == "the disk" and disclosed("") == ""
    for changed in (text + SECRET, f"{text}: {SECRET}", text.replace("disk", SECRET)):
        assert SECRET not in disclosed(changed)


def test_a_secret_in_any_failure_stays_on_the_device(scene, template, monkeypatch):
    scene.found(template, rounds=10**5)
    scene.enrol("a")
    sent, send, device = [], Endpoint.send, Device(scene.device("a"))
    monkeypatch.setattr(Endpoint, "send", lambda *given: sent.append(given[2]) or send(*given))
    good, path = scene.data("a").read_text(), scene.folder / f"{SECRET}.csv"

    def check(rows, words):
        path.write_text(rows)
        stop = threading.Event()
        with ThreadPoolExecutor() as pool, suppress(EdgeflError):
            running = pool.submit(device.run, data=path, threads=1, stop=stop)
            try:
                wait_for(lambda: words in scene.status()["devices"][0]["problem"], 60)
                wait_for(lambda: SECRET in device.status()["problem"], 60)
            finally:
                stop.set()
            running.result()

    for rows, words in BAD_ROWS:
        check(rows, words)
    for target, stand_in, words in FAILURES:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(target, stand_in)
            check(good, words)
    assert len(sent) > 20 and SECRET not in repr(sent) and SECRET not in repr(scene.status())
