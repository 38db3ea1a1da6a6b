"""Each device knows one of three labels, so an answer shows whose expert is being served."""

import json
import random

import pytest

from deployment import LABELS, TINY_JOB, finish, in_process, passphrase_option, wait_for, write_rows
from edgefl.harness.brokers import free_port
from edgefl_models.errors import EdgeflError


def refused(cause, *arguments):
    with pytest.raises(EdgeflError, match=cause):
        in_process(*arguments)


def found(folder, broker, *settings):
    """A gateway, and a file for each device, named for the one label in it."""
    sample = write_rows(folder / "sample.csv", 60, seed=0)
    header, *rows = write_rows(folder / "all.csv", 270, seed=1).read_text().splitlines()
    for label in LABELS:
        own = [row for row in rows if row.endswith(label)]
        (folder / f"{label}.csv").write_text("\n".join([header, *own]) + "\n")
    (folder / "job.toml").write_text(TINY_JOB)
    in_process(
        *("gateway", "init", folder / "gateway", "--job", folder / "job.toml", "--broker", broker),
        *("--sample", sample, "--validate", sample, "--set", "method=one-shot"),
        *(f"--set={setting}" for setting in ("one_shot.gate=centroids", *settings)),
    )
    in_process("gateway", "invite", folder / "gateway", *LABELS, "--out", folder)
    return folder / "gateway"


def known_labels(*predict):
    """The labels whose rows it nearly all gets right."""
    answers = [
        json.loads(line)["prediction"] for line in in_process(*predict, "--json").splitlines()
    ]
    return {label for at, label in enumerate(LABELS) if answers[at::3].count(label) >= 90}


def test_experts_come_and_go_without_any_device_training_again(deployment, rows_file):
    folder = deployment.folder
    gateway = found(folder, deployment.broker_url, "round.quorum=2")

    def start(name, *options):
        return deployment.start_device(name, "--token-file", folder / f"{name}.token", *options)

    def mixture():
        return deployment.status()["mixture"]

    # The first device connects once and is gone. Its upload outlives the gateway's crash.
    service, north = deployment.start_gateway(), start("north")
    wait_for(lambda: mixture()["arriving"] == ["north"])
    north.kill()
    service.kill()
    deployment.start_gateway()
    east = start("east")
    wait_for(lambda: deployment.status()["done"] and deployment.status("east")["done"])
    assert known_labels("device", "predict", folder / "east", rows_file) == {"north", "east"}

    assert "round 2 is committed, and release 2" in finish(start("south", "--until-done"))
    assert known_labels("device", "predict", folder / "south", rows_file) == set(LABELS)

    # The validation score falls by a third, which would stop any other release.
    in_process("gateway", "revoke", gateway, "north")
    wait_for(lambda: deployment.status()["done"] and deployment.status("east")["release"] == 3)
    assert known_labels("device", "predict", folder / "east", rows_file) == {"east", "south"}
    assert mixture()["experts"] == ["east", "south"]
    assert deployment.status("east")["weights_sha256"] == deployment.status()["weights_sha256"]
    assert east.log.read_text().count("training for round") == 1
    assert "release 3 is in place" in finish(start("south", "--until-done"))  # it was away
    assert "Mixture: 2 expert(s)" in in_process("gateway", "status", gateway)
    in_process("gateway", "export", gateway, folder / "bundle")
    assert known_labels("predict", folder / "bundle", rows_file) == {"east", "south"}
    refused("revoked device's expert", "gateway", "rollback", gateway)
    refused("trains only once", "gateway", "extend", gateway, 3)
    refused("is a mixture", "gateway", "export", gateway, folder / "adapters", "--adapters")


def test_uploads_and_the_release_travel_as_files_with_no_broker(tmp_path, rows_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("edgefl.console.signal.signal", lambda *_: None)
    monkeypatch.setattr("edgefl_gateway.cli.log_to_stderr", lambda **_: None)
    gateway = found(tmp_path, f"mqtt://127.0.0.1:{free_port()}")
    for name in LABELS:
        in_process("gateway", "pack", gateway, name, f"{name}.job")
        in_process("device", "unpack", name, f"{name}.job", "--token-file", f"{name}.token")
        in_process("device", "allow", name, "model")
        in_process("device", "pack", name, f"{name}.up", "--data", f"{name}.csv", "--threads", 1)
    assert b"one-shot" not in (tmp_path / "east.job").read_bytes()  # as the job's text has it

    for name in ("east.up", "east.job"):
        content = bytearray((tmp_path / name).read_bytes())
        content[random.Random(0).randrange(len(content) // 2, len(content))] ^= 1
        (tmp_path / f"bad-{name}").write_bytes(content)
    refused("bad-east.up is refused", "gateway", "unpack", gateway, "north.up", "bad-east.up")
    refused("other direction", "gateway", "unpack", gateway, "north.job")
    refused("not a parcel", "gateway", "unpack", gateway, "north.csv")
    refused("not a parcel", "gateway", "pack", gateway, "north", "north.csv")
    refused("signature", "device", "unpack", "east", "bad-east.job")
    refused("it is for north", "device", "unpack", "east", "north.job")
    status = json.loads(in_process("gateway", "status", gateway, "--json"))
    assert {device["state"] for device in status["devices"]} == {"invited"}
    assert status["mixture"]["arriving"] == []

    in_process("gateway", "unpack", gateway, *(f"{name}.up" for name in LABELS))
    assert json.loads(in_process("gateway", "status", gateway, "--json"))["missing"] == []
    assert "in already" in in_process("gateway", "unpack", gateway, "east.up")
    assert "release 1 is in place" in in_process("gateway", "run", gateway, "--until-done")
    in_process("gateway", "pack", gateway, "east", "release")
    for parcel in ("release", "release", "east.job"):
        in_process("device", "unpack", "east", parcel)
    assert known_labels("device", "predict", "east", rows_file) == set(LABELS)
    assert not json.loads(in_process("device", "status", "east", "--json"))["pending"]
    in_process("gateway", "export", gateway, "bundle")
    next_job = "--job", "job.toml", "--sample", "sample.csv", "--set", "model.start_from=bundle"
    refused("one-shot mixture", "gateway", "new-job", gateway, *next_job)

    in_process("gateway", "revoke", gateway, "north")
    refused("revoked", "gateway", "unpack", gateway, "north.up")
    refused("revoked", "gateway", "pack", gateway, "north", "north.job")
    in_process("gateway", "rotate", gateway)
    refused("has since replaced", "gateway", "unpack", gateway, "south.up")
    for command in (("pack", gateway, "east", "newer"), ("export", gateway, "later")):
        refused("still holds a revoked device's expert", "gateway", *command)
    in_process("gateway", "run", gateway, "--until-done")
    in_process("gateway", "pack", gateway, "east", "newer")
    in_process("device", "unpack", "east", "newer")
    refused("older than", "device", "unpack", "east", "release")


def test_a_device_packs_its_one_upload_again_after_a_verdict_or_a_restore(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gateway = found(tmp_path, f"mqtt://127.0.0.1:{free_port()}")

    def there_and_back(fleet, *options):
        in_process("gateway", "pack", fleet, "east", "down")
        in_process("device", "unpack", "east", "down", "--token-file", "east.token")
        in_process("device", "allow", "east", "model")
        in_process("device", "pack", "east", "up", *options)
        return in_process("gateway", "unpack", fleet, "up")

    training = "--data", "east.csv", "--threads", 1
    assert "sends no upload" in there_and_back(gateway)
    in_process("gateway", "backup", gateway, "backup.zip", passphrase_option(tmp_path))
    assert "Took the expert" in there_and_back(gateway, *training)
    assert "in already" in there_and_back(gateway)
    in_process("gateway", "restore", "restored", "backup.zip", passphrase_option(tmp_path))
    assert "Took the expert" in there_and_back("restored")
    again = "--job", "job.toml", "--sample", "sample.csv", "--set", "method=one-shot"
    in_process("gateway", "new-job", "restored", *again)
    assert "sends no upload" in there_and_back("restored")
