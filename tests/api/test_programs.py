import json
import math
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from typer.main import get_command

import edgefl
from deployment import PASSPHRASE, TINY_JOB, wait_for
from edgefl.cli import app
from edgefl.harness.brokers import free_port, is_listening

JOB = msgspec.toml.decode(TINY_JOB) | {"privacy": {"secure_sum": False}}  # for one device
ROW = {"x": 3, "y": 0}


def open_files(folder):
    names = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            names.add(descriptor.readlink())
    return [name for name in names if folder in name.parents]


def make_fleet(folder, url, sample, settings=None):
    gateway = edgefl.Gateway(str(folder / "gateway"))
    gateway.init(job=JOB, broker=url, sample=str(sample), settings=settings)
    return gateway, edgefl.Device(str(folder / "pi")), gateway.invite("pi", out=folder)["pi"]


@pytest.mark.parametrize("program", ["Gateway", "Device"])
def test_each_command_has_a_method(program):
    commands = get_command(app).commands[program.lower()].commands
    names = {name.replace("-", "_") for name, command in commands.items() if not command.hidden}
    assert "run" in names and names <= vars(getattr(edgefl, program)).keys()


def test_a_gateway_is_steered_without_printing_and_leaves_nothing_open(tmp_path, rows_file, capfd):
    gateway, _, token = make_fleet(tmp_path, f"mqtt://127.0.0.1:{free_port()}", rows_file)
    assert (tmp_path / "pi.token").read_text().strip() == token
    assert gateway.extend(2).rounds == 5
    gateway.pause()
    assert gateway.status()["paused"]
    gateway.resume()
    gateway.revoke("pi")
    gateway.rotate()
    *_, last = gateway.log()
    assert gateway.new_job(JOB, sample=rows_file, settings={"rounds": 7}).number == 2
    assert [entry["event"] for entry in gateway.log(since=last["hash"])] == ["job"]
    copy = edgefl.Gateway(tmp_path / "copy")
    assert gateway.backup(tmp_path / "backup", passphrase=PASSPHRASE) == 0
    assert copy.restore(tmp_path / "backup", passphrase=PASSPHRASE).round == 0
    status = copy.status()
    assert (status["rounds"], status["paused"]) == (7, False)
    assert status["devices"][0]["state"] == "revoked"
    assert not open_files(tmp_path) and not capfd.readouterr().out

    for call, cause in [
        (lambda: gateway.extend(0), "rounds is 0. Give a whole number from 1 to 1,000,000"),
        (lambda: gateway.extend(1.5), "Give a whole number"),
        (lambda: gateway.invite("pi-2", days=math.nan), "days is nan"),
        (lambda: gateway.invite(["pi-2"]), "each name as an argument"),
        (lambda: gateway.invite("pi-2", out=rows_file / "tokens"), "tokens: Not a directory"),
        (lambda: edgefl.Gateway(tmp_path).status(), "is not a gateway's folder"),
        (lambda: edgefl.Device(tmp_path).run(pause_above_load=2), "from 0.01 to 1"),
        (lambda: edgefl.Device(tmp_path).serve(threads=0), "threads is 0"),
        (lambda: edgefl.Device(tmp_path).enrol(tmp_path / "lost"), "lost: No such file"),
    ]:
        with pytest.raises(edgefl.EdgeflError, match=cause):
            call()
    assert (gateway.status()["rounds"], len(gateway.status()["devices"])) == (7, 1)


@pytest.mark.slow
def test_a_fleet_trains_and_serves_on_the_threads_of_one_script(tmp_path, broker, rows_file):
    gateway, device, token = make_fleet(tmp_path, broker.url, rows_file)
    stop, port, records = threading.Event(), free_port(), []
    with ThreadPoolExecutor() as pool:
        try:
            running = pool.submit(gateway.run, stop=stop, on_record=records.append)
            wait_for(lambda: gateway.status()["running"])
            assert device.enrol(token, allow=["updates"]).confirmed
            ended = device.run(data=str(rows_file), until_done=True, threads=1)
            serving = pool.submit(device.serve, http=f"127.0.0.1:{port}", stop=stop)
            wait_for(lambda: serving.done() or is_listening(port))
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/status") as answer:
                assert json.load(answer)["release"] == ended["release"]
        finally:
            stop.set()
    assert serving.result() is None and ended["outcome"].startswith("Done: round 3")
    assert running.result()["weights_sha256"] == ended["weights_sha256"]
    assert {record["round"] for record in records} == {0, 1, 2, 3}
    assert gateway.export(tmp_path / "model") == 3
    assert device.predict([ROW])[0]["prediction"] == "east"
    assert device.predict(rows_file) == [
        *edgefl.Predictor(tmp_path / "model").predict_file(rows_file)
    ]
    assert "training" not in [thread.name for thread in threading.enumerate()]
    assert not open_files(tmp_path / "pi") and not open_files(gateway.folder)


STOPS_IN_MID_STEP = """
import sys, threading, torch, edgefl

stop, device = threading.Event(), edgefl.Device(sys.argv[1])
torch.nn.modules.module.register_module_forward_hook(lambda *_: stop.set())
ended = device.run(data=sys.argv[2], token_file=sys.argv[3], allow=["updates"], stop=stop)
print(ended["outcome"])
"""


@pytest.mark.slow
def test_a_script_that_stops_a_device_in_mid_round_exits_cleanly(tmp_path, broker, rows_file):
    gateway, device, _ = make_fleet(tmp_path, broker.url, rows_file, {"train.steps": 10**5})
    stop, arguments = threading.Event(), [device.folder, rows_file, tmp_path / "pi.token"]
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(gateway.run, stop=stop)
            command = [sys.executable, "-c", STOPS_IN_MID_STEP, *arguments]
            done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        finally:
            stop.set()
    assert (done.returncode, done.stdout, done.stderr) == (0, "Stopped after round 0.\n", "")
