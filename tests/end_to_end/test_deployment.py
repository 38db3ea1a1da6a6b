import json
import shutil
import stat
import subprocess
import sys

import pytest

from deployment import LABELS, TINY_JOB, UNMASKED, fail, finish, patched, succeed, wait_for
from edgefl.harness.brokers import free_port


def predictions(output):
    return [json.loads(line)["prediction"] for line in output.splitlines()]


@pytest.mark.parametrize(
    "broker_kind", [pytest.param("embedded", marks=pytest.mark.slow), "mosquitto"], indirect=True
)
def test_a_fleet_set_up_by_hand_learns_and_a_late_device_serves_the_same(deployment, rows_file):
    deployment.init("round.min_devices=2", options=["--validate", rows_file], by=succeed)
    gateway = deployment.start_gateway()
    deployment.enrol("north-pi")
    succeed("device", "enroll", deployment.device("jetson"), "-", input=deployment.invite("jetson"))
    devices = [deployment.start_device(name, "--until-done") for name in ("north-pi", "jetson")]
    for device in devices:
        assert "round 3 is committed, and release 1 is in place" in finish(device)
    gateway.stop()
    assert gateway.process.returncode == 0

    deployment.start_gateway()
    deployment.enrol("late")
    finish(deployment.start_device("late", "--until-done", trains=False))

    status = json.loads(succeed("gateway", "status", deployment.gateway, "--json"))
    assert status["round"] == 3
    assert [record["devices"] for record in status["history"]] == [2, 2, 2]
    assert status["history"][-1]["score"] > 0.9
    assert {device["name"] for device in status["devices"]} == {"north-pi", "jetson", "late"}
    assert "round 3 of 3, done" in succeed("gateway", "status", deployment.gateway)
    bundle = deployment.folder / "bundle"
    succeed("gateway", "export", deployment.gateway, bundle)
    exported = succeed("predict", bundle, rows_file, "--json")
    right = [answer == LABELS[row % 3] for row, answer in enumerate(predictions(exported))]
    assert len(right) == 300 and sum(right) > 270
    for name in ("north-pi", "late"):
        own = json.loads(succeed("device", "status", deployment.device(name), "--json"))
        assert (own["round"], own["weights_sha256"]) == (3, status["weights_sha256"])
        assert (
            succeed("device", "predict", deployment.device(name), rows_file, "--json") == exported
        )

    for keys in (deployment.gateway / "gateway.db", deployment.device("late") / "device.db"):
        assert stat.S_IMODE(keys.stat().st_mode) == 0o600
    assert "is not a bundle" in fail("gateway", "export", deployment.gateway, deployment.folder)
    for command in (
        ["predict", bundle, rows_file],
        ["device", "run", deployment.device("late"), "--until-done"],
        ["gateway", "status", deployment.gateway],
    ):
        timed = [sys.executable, "-X", "importtime", "-m", "edgefl", *command]
        imports = subprocess.run(timed, capture_output=True, text=True, check=True).stderr
        assert " edgefl.cli\n" in imports and " torch\n" not in imports


@pytest.mark.slow
def test_a_device_enrolled_before_the_gateway_runs_joins_when_it_does(deployment):
    deployment.init("round.min_devices=1")
    assert "did not answer" in succeed(
        "device", "enrol", deployment.device("early"), deployment.invite("early")
    )
    device = deployment.start_device("early", "--until-done")
    gateway = deployment.start_gateway("--until-done")
    assert "release 1 is in place" in finish(device)
    assert "Done: round 3 is committed" in finish(gateway)


def test_mistakes_get_errors_that_name_their_cause(deployment, tmp_path):
    deployment.init("round.min_devices=1")
    deployment.start_gateway()
    replaced, token = deployment.invite("pi"), deployment.invite("pi")
    folder = deployment.device("pi")

    assert "cut short" in fail("device", "enrol", folder, token[:-12])
    assert "not a token" in fail("device", "enrol", folder, "hello")
    assert not folder.exists()
    assert "replaced by a newer one" in fail("device", "enrol", folder, replaced)
    for _ in range(2):
        assert "Enrolled pi" in succeed("device", "enrol", folder, token)
    assert "replaced by a newer one" in fail("device", "enrol", folder, replaced)
    assert deployment.status("pi")["enrolled"]
    (here := tmp_path / "here").mkdir()
    assert "Enrolled dot" in succeed("device", "enrol", ".", deployment.invite("dot"), cwd=here)
    expired = deployment.invite("slow", "--days", "0.000001")
    assert "no longer valid" in fail("device", "enrol", tmp_path / "slow", expired)
    assert "already used the token" in fail("device", "enrol", tmp_path / "thief", token)
    assert "lower-case" in fail("gateway", "invite", deployment.gateway, "a/#")
    nowhere = deployment.invite("far", "--broker", f"mqtt://127.0.0.1:{free_port()}")
    assert "connection was refused" in fail("device", "enrol", tmp_path / "far", nowhere)

    assert "no release yet" in fail("device", "predict", folder, deployment.sample)
    assert "not a device's folder" in fail("device", "status", deployment.gateway)
    assert "gone.csv: no such file" in fail("device", "run", folder, "--data", "gone.csv")
    (tmp_path / "other.csv").write_text("x,height,side\n1,2,north\n")
    message = fail("device", "run", folder, "--data", tmp_path / "other.csv", "--allow=updates")
    assert "other.csv" in message and '"y"' in message
    wait_for(lambda: deployment.state_of("pi") == "stopped")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (["--broker", "localhost:1883"], "not a broker address"),
        (["--set", "method=local"], "for `edgefl simulate` only"),
        (
            [f"--set={UNMASKED}", "--set", "exchange.codec=trustformer"],
            "for `edgefl simulate` only",
        ),
        (["--set", "exchange.codec=zip"], "kmeans"),
        (["--set", "data.target=colour"], "colour"),
    ],
)
def test_a_refused_init_leaves_nothing(tmp_path, rows_file, change, cause):
    (tmp_path / "job.toml").write_text(TINY_JOB)
    shutil.move(rows_file, tmp_path / "sample.csv")
    arguments = ["--job", "job.toml", "--broker", "mqtt://127.0.0.1:1", "--sample", "sample.csv"]
    assert cause in fail("gateway", "init", "fleet", *arguments, *change, cwd=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.toml", "sample.csv"]


def test_a_device_stays_out_of_a_job_that_needs_what_it_does_not_know(deployment):
    deployment.init()
    newer = patched("edgefl.job.plugins.needs_of", "lambda *_: ('future',)")
    deployment.start_after(newer, "gateway", "gateway", "run", deployment.gateway)
    deployment.enrol("old")
    deployment.start_device("old")
    wait_for(
        lambda: deployment.state_of("old") == deployment.status("old")["state"] == "needs-upgrade"
    )
    assert "needs future" in deployment.status("old")["problem"]
