import sys

import pytest

from deployment import patched, wait_for
from edgefl.harness.processes import Child
from edgefl_device.allowance import written_by_process

TOMORROW = "\nimport time; real = time.time; time.time = lambda: real() + 86_400"


def problem(scene):
    (device,) = scene.status()["devices"]
    return device["problem"] if device["state"] == "paused" else ""


@pytest.mark.slow
def test_daily_budget_for_sending_holds_across_a_restart(scene, template, link):
    budget = ("--send-mb-per-day", 0.03)
    scene.found(template, rounds=1000, release_every=1000)
    scene.enrol("a", "--broker", link.url)
    scene.allow("a")
    enrolling = link.up.wire_bytes
    with scene.start_device("a", *budget):
        wait_for(lambda: "budget for sending" in problem(scene))
        wait_for(lambda: not scene.status("a")["pending"])
        assert link.up.wire_bytes - enrolling <= 30_000
    wait_for(lambda: scene.state_of("a") == "stopped")
    done = scene.status()["round"]
    assert done >= 2
    with scene.start_device("a", *budget):
        wait_for(lambda: "budget for sending" in problem(scene) and scene.status("a")["rows"])
    assert scene.status()["round"] == done
    scene.start_gated("a", *budget, prelude=TOMORROW)
    wait_for(lambda: scene.status()["round"] > done)


@pytest.mark.slow
def test_daily_budget_for_writing_pauses_the_device(scene, template):
    before = written_by_process()
    scene.found(template, rounds=1000)
    if written_by_process() == before:
        pytest.skip("the tests' folder is not on a disk")
    scene.enrol("a")
    scene.start_device("a", "--write-mb-per-day", 2)
    wait_for(lambda: "budget for writing" in problem(scene))
    assert scene.status()["round"] < 1000


@pytest.mark.slow
def test_hot_device_pauses_until_it_has_cooled(scene, template, tmp_path):
    sensor = tmp_path / "thermal_zone0" / "temp"
    sensor.parent.mkdir()
    sensor.write_text("81000")
    scene.found(template)
    scene.enrol("a")
    scene.allow("a")
    zones = patched("edgefl_device.allowance.THERMAL_ZONES", f"Path({str(tmp_path)!r})")
    scene.start_gated("a", "--pause-above-c", 80, prelude=zones)
    wait_for(lambda: "passed 80 C" in problem(scene) and scene.status("a")["rows"])
    assert scene.status()["round"] == 0
    sensor.write_text("60000")
    scene.final_weights("a")


def test_device_pauses_while_another_program_is_busy(scene, template, tmp_path):
    scene.found(template)
    scene.enrol("a")
    command = "device", "run", scene.device("a"), "--pause-above-load", 0.01
    spinner = [sys.executable, "-c", "while True: pass"]
    with Child(spinner, log=tmp_path / "busy.log"):
        scene.start_after(patched("edgefl_device.allowance.CHECK_EVERY_S", 0.5), "a", *command)
        wait_for(lambda: "keep the processor busy" in problem(scene))
