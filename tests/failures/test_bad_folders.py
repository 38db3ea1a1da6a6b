import copy
import resource
import shutil
from pathlib import Path

import pytest

from benchmarks.faults.endurance import measure_endurance
from benchmarks.faults.power_cuts import cut_at_each_write, record
from deployment import fail, finish, wait_for
from edgefl_models.package import ModelPackage
from edgefl_models.spec import WEIGHTS_FILE

# The log goes to a pipe, which has room when files have none.
LOG_TO_PIPE = "\nimport os; os.dup2(1, 2)"


def fill_disk(child):
    resource.prlimit(child.process.pid, resource.RLIMIT_FSIZE, (0, 0))


def last_error(child):
    output = child.process.stdout.read().decode()
    assert child.process.wait() == 1 and "Traceback" not in output, output
    return output.rpartition("Error: ")[2]


@pytest.mark.slow
def test_full_disk_gets_a_clear_error_and_loses_nothing(scene, template, unbroken):
    scene.found(template).kill()
    gateway = scene.start_after(
        LOG_TO_PIPE, "pipe", "gateway", "run", scene.gateway, stdout_pipe=True
    )
    scene.enrol("a")
    device = scene.start_gated("a", prelude=LOG_TO_PIPE, stdout_pipe=True)
    scene.allow("a", 1)
    wait_for(lambda: scene.status("a")["round"] == 1 and not scene.status("a")["pending"])
    fill_disk(device)
    scene.allow("a")
    error = last_error(device)
    assert str(scene.device("a")) in error and "committed is safe" in error

    fill_disk(gateway)
    scene.start_device("a")
    error = last_error(gateway)
    assert str(scene.gateway) in error and "committed is safe" in error
    assert scene.status()["round"] == 1
    scene.start_gateway()
    assert scene.final_weights("a") == unbroken


def test_second_process_on_a_folder_is_refused(scene, template):
    gateway = scene.found(template)
    scene.enrol("a")
    device = scene.start_device("a", trains=False)
    wait_for(lambda: scene.status("a")["state"] == "idle")
    for program, folder in (("gateway", scene.gateway), ("device", scene.device("a"))):
        assert f"{folder}: another edgefl process" in fail(program, "run", folder)
    assert gateway.process.poll() is None and device.process.poll() is None


def test_damaged_state_file_is_named_and_left_as_it_is(scene, template):
    with scene.found(template):
        scene.enrol("a")
    (weights,) = (scene.gateway / "tensors").iterdir()
    for program, folder, path in (
        ("gateway", scene.gateway, scene.gateway / "gateway.db"),
        ("gateway", scene.gateway, weights),
        ("gateway", scene.gateway, scene.gateway / "job-1/kit.zip"),
        ("device", scene.device("a"), scene.device("a") / "device.db"),
    ):
        whole = path.read_bytes()
        for damaged in (b"", whole[: len(whole) // 2], whole[:200] + bytes(len(whole) - 200)):
            path.write_bytes(damaged)
            assert f"{path} is damaged" in fail(program, "run", folder)
            assert path.read_bytes() == damaged
        path.write_bytes(whole)


@pytest.mark.slow
def test_device_whose_weights_fail_their_hash_repairs_itself(scene, template):
    scene.found(template, rounds=36, release_every=100)
    scene.enrol("a")
    with scene.start_gated("a"):
        scene.train_until("a", 34)
    for path in (scene.device("a") / "tensors").iterdir():
        path.write_bytes(path.read_bytes()[:-4] + b"flip")
    scene.start_device("a")
    scene.final_weights("a")
    assert "fetching the weights again" in scene.log("a")


@pytest.mark.slow
def test_device_fetches_a_damaged_bundle_or_a_deleted_package_again(scene, template):
    scene.found(template)
    scene.enrol("a")
    with scene.start_device("a"):
        scene.final_weights("a")
    served = Path(scene.status("a")["bundle"], WEIGHTS_FILE)
    whole = served.read_bytes()
    served.write_bytes(whole[:-4] + b"flip")
    shutil.rmtree(package := scene.device("a") / "kit")
    finish(scene.start_device("a", "--until-done", trains=False))
    assert served.read_bytes() == whole
    assert ModelPackage(package).spec == ModelPackage(scene.gateway / "job-1/kit").spec


@pytest.mark.slow
@pytest.mark.parametrize("broker_kind", ["mosquitto"], indirect=True)
def test_power_cut_at_any_write_leaves_the_last_commit(broker_kind):
    recordings = record(rounds=2)
    disk, calls, opening = copy.deepcopy(recordings["gateway"])
    assert len(recordings) > 1
    for recording in recordings.values():
        found = cut_at_each_write(*recording)
        assert found["commits"] >= 4 and found["first_failures"] == []
    without_syncs = [call for call in calls if call.name != "fsync"]
    assert cut_at_each_write(disk, without_syncs, opening)["failures"]


@pytest.mark.slow
@pytest.mark.parametrize("broker_kind", ["mosquitto"], indirect=True)
def test_memory_open_files_and_disk_stay_flat(broker_kind):
    """`python -m benchmarks faults-endurance` goes on to round 1,000."""
    found = measure_endurance(early=100, late=250, devices=1)
    assert len(found["round_100"]) == 6  # three measures, of the gateway and of the device
    for name, before in found["round_100"].items():
        # A sample may catch a file that is there for a moment.
        limit = before + 4 if name.endswith("open_files") else 1.25 * before
        assert found["round_250"][name] <= limit, name
