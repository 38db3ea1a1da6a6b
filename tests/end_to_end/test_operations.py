import json
import shutil
import urllib.request

import pytest

from deployment import (
    TINY_JOB,
    UNMASKED,
    fail,
    finish,
    passphrase_option,
    succeed,
    wait_for,
    write_rows,
)
from edgefl.harness.brokers import free_port


def command(deployment, name, *arguments):
    return succeed("gateway", name, deployment.gateway, *arguments)


def done_at(deployment, round_number, *names):
    """Waits until the job is done at this round, and the devices serve the gateway's release."""

    def reached():
        gateway = deployment.status()
        keys = ("done", "round", "weights_sha256", "release", "job")
        agree = all(deployment.status(n)[key] == gateway[key] for n in names for key in keys)
        return gateway["done"] and gateway["round"] == round_number and agree and gateway

    return wait_for(reached)


def events(deployment):
    return [json.loads(line) for line in command(deployment, "log", "--json").splitlines()]


def start(deployment, *settings, names=("a",), options=()):
    deployment.init(f"round.min_devices={len(names)}", *settings, options=options)
    gateway = deployment.start_gateway()
    for name in names:
        deployment.enrol(name)
    return gateway, [deployment.start_device(name) for name in names]


@pytest.mark.slow
def test_a_running_fleet_is_paused_extended_rekeyed_and_given_a_new_job(deployment, tmp_path):
    start(deployment)
    first = done_at(deployment, 3, "a")
    command(deployment, "pause")
    assert "5 rounds" in command(deployment, "extend", 2)
    command(deployment, "rotate")
    wait_for(lambda: not deployment.status("a")["done"] and deployment.state_of("a") == "idle")
    assert deployment.status()["round"] == 3 and "Paused" in command(deployment, "status")
    command(deployment, "resume")
    assert done_at(deployment, 5, "a")["release"] > first["release"]

    (tmp_path / "wide.toml").write_text(TINY_JOB.replace("width = 8", "width = 12"))
    new_job = ["--job", tmp_path / "wide.toml", "--sample", deployment.sample]
    assert "colour" in fail(
        "gateway", "new-job", deployment.gateway, *new_job, "--set=data.target=colour"
    )
    assert deployment.status()["job"] == 1
    command(deployment, "export", exported := deployment.gateway / "job-1-model")
    command(deployment, "new-job", *new_job, "--set=rounds=2", f"--set={UNMASKED}")
    assert exported.is_dir()
    assert done_at(deployment, 2, "a")["job"] == 2
    assert succeed("device", "predict", deployment.device("a"), deployment.sample).startswith(
        "north\n"
    )

    log = events(deployment)
    assert [entry["round"] for entry in log if entry["event"] == "round"] == [1, 2, 3, 4, 5, 1, 2]
    kinds = {"enrolment", "release", "pause", "extension", "rotation", "job"}
    assert kinds <= {entry["event"] for entry in log}
    assert len(command(deployment, "log", "--since", log[-3]["hash"]).splitlines()) == 2
    assert "No entry" in fail("gateway", "log", deployment.gateway, "--since", "00")


def test_a_revoked_device_learns_no_more_and_a_new_board_takes_its_name(deployment):
    start(deployment, "rounds=100000", "round.release_every=2", names=("a", "b"))
    wait_for(lambda: deployment.status("b")["release"])
    command(deployment, "revoke", "b")
    (revocation,) = (
        n for n, entry in enumerate(events(deployment)) if entry["event"] == "revocation"
    )
    wait_for(lambda: deployment.status("b")["state"] == "revoked")
    reached = deployment.status()["round"]
    wait_for(lambda: deployment.status()["round"] > reached + 3)
    log = events(deployment)
    before, after = (
        [e for e in part if e["event"] == "round"] for part in (log[:revocation], log[revocation:])
    )
    assert any("b" in entry["devices"] for entry in before)
    assert {tuple(entry["devices"]) for entry in after} == {("a",)}
    assert deployment.status("b")["round"] <= before[-1]["round"]
    assert deployment.state_of("b") == "revoked"
    assert succeed("device", "predict", deployment.device("b"), deployment.sample)

    assert "--replace" in fail("gateway", "invite", deployment.gateway, "b")
    succeed("device", "enrol", deployment.device("new-b"), deployment.invite("b", "--replace"))
    deployment.start_device("new-b", trains=False)
    wait_for(lambda: deployment.status("new-b")["round"] > reached)
    assert deployment.status("b")["state"] == "revoked"


@pytest.mark.slow
def test_a_rollback_needs_no_download_and_can_restart_the_training(deployment):
    start(deployment, "rounds=4", "round.release_every=2")
    second = done_at(deployment, 4, "a")
    assert "model of round 2" in command(deployment, "rollback")
    done_at(deployment, 4, "a")
    device = deployment.status("a")
    assert (device["release"], device["release_round"]) == (second["release"] + 1, 2)
    assert "snapshot" not in (deployment.folder / "a.log").read_text()
    assert "no earlier release" in fail("gateway", "rollback", deployment.gateway)

    command(deployment, "extend", 2)
    done_at(deployment, 6, "a")
    command(deployment, "pause")
    command(deployment, "rollback", "--retrain")
    weights = {
        entry["round"]: entry["weights"] for entry in events(deployment) if "weights" in entry
    }
    assert deployment.status()["weights_sha256"].startswith(weights[2])
    command(deployment, "resume")
    assert done_at(deployment, 11, "a")["release_round"] == 11


@pytest.mark.slow
def test_a_fleet_goes_on_from_a_backup_made_while_it_ran(deployment, tmp_path):
    gateway, _ = start(deployment, "rounds=100000", "round.release_every=2")
    open_token = deployment.invite("spare")
    wait_for(lambda: deployment.status()["round"] > 2)
    backup = tmp_path / "fleet.backup", passphrase_option(tmp_path)
    command(deployment, "backup", *backup)
    command(deployment, "rotate")
    reached = deployment.status()["round"]
    wait_for(lambda: (deployment.status("a")["release_round"] or 0) > reached + 4)
    gateway.kill()
    for tensors in (deployment.gateway / "tensors").iterdir():
        tensors.write_bytes(b"worn out")
    assert "is damaged" in fail("gateway", "backup", deployment.gateway, *backup)
    shutil.rmtree(deployment.gateway)

    assert "not a whole file" in fail("gateway", "restore", deployment.gateway, deployment.sample)
    assert "later revocation" in command(deployment, "restore", *backup)
    command(deployment, "pause")
    deployment.start_gateway()
    restored = deployment.status()
    assert 2 < restored["round"] <= reached
    wait_for(lambda: deployment.status("a")["weights_sha256"] == restored["weights_sha256"])
    wait_for(lambda: deployment.status("a")["release_round"] <= restored["round"])
    assert "no longer valid" in fail("device", "enrol", tmp_path / "spare", open_token)
    command(deployment, "resume")
    wait_for(lambda: deployment.status("a")["release_round"] > restored["round"] + 2)


@pytest.mark.slow
@pytest.mark.parametrize("judge", ["gateway", "device"])
def test_a_model_spoiled_by_new_rows_is_refused_and_the_good_one_stays(
    deployment, rows_file, judge
):
    options = ["--validate", rows_file]
    deployment.init(
        *("round.min_devices=1", "round.new_rows=200", "train.steps=40"),
        options=options if judge == "gateway" else (),
    )
    deployment.start_gateway()
    for name in ("a", "kiosk"):
        deployment.enrol(name)
    deployment.start_device("a", *(options if judge == "device" else ()))
    kiosk = deployment.start_device("kiosk", trains=False)
    wait_for(lambda: deployment.status("kiosk")["release_round"] == 3)
    wait_for(lambda: "new rows" in deployment.status()["waiting_for"])

    wrong = write_rows(deployment.folder / "wrong.csv", 900, seed=1).read_text()
    with deployment.data("a").open("a") as file:
        file.write(wrong.partition("\n")[2].replace("north", "south").replace("east", "south"))
    cause = "validation accuracy" if judge == "gateway" else "held-out examples"
    assert cause in wait_for(lambda: deployment.status()["refusal"])
    release = deployment.status()["release"]
    wait_for(lambda: all(deployment.status(n)["release"] == release for n in ("a", "kiosk")))
    assert deployment.status()["round"] == 4
    assert {deployment.status(name)["release_round"] for name in ("a", "kiosk")} == {3}
    said = kiosk.log.read_text()
    assert "from round 3" in said and "from round 4" not in said


def test_two_copies_of_a_device_show_on_the_dashboard_and_in_json_logs(deployment, tmp_path):
    deployment.init("round.min_devices=2")
    port = free_port()
    gateway = deployment.start_gateway("--http", f"127.0.0.1:{port}", "--log-json")
    command(deployment, "invite", "a", "b", "--out", tmp_path / "tokens")
    original = deployment.start_device(
        "a", "--token-file", tmp_path / "tokens/a.token", trains=False
    )
    wait_for(lambda: deployment.state_of("a") == "idle")
    original.stop()
    wait_for(lambda: deployment.state_of("a") == "stopped")
    shutil.copytree(deployment.device("a"), deployment.device("copy"))
    assert "already belongs" in fail(
        "device", "run", deployment.device("copy"), "--token-file", tmp_path / "tokens/b.token"
    )
    deployment.start_device("a", trains=False)
    wait_for(lambda: deployment.state_of("a") == "idle")

    token = (deployment.gateway / "dashboard.token").read_text().strip()

    def get(path):
        bearer = {"Authorization": f"Bearer {token}"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", headers=bearer)
        with urllib.request.urlopen(request) as reply:
            return reply.read().decode()

    assert not json.loads(get("/status.json"))["devices"][0]["cloned"]
    deployment.start_device("copy", trains=False)
    wait_for(lambda: json.loads(get("/status.json"))["devices"][0]["cloned"])
    assert (
        "edgefl_broker_connected 1" in get("/metrics") and get("/healthz") and "<html" in get("/")
    )
    gateway.process.terminate()
    *said, _ = finish(gateway).splitlines()
    said.remove(f"Dashboard: http://127.0.0.1:{port}/?token={token}")
    assert token not in "".join(said)
    lines = [json.loads(line) for line in said]
    assert any(line["level"] == "warning" and "two live" in line["message"] for line in lines)
