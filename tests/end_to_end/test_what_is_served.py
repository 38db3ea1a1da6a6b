"""What a fleet serves outlives the job that made it, and so does what an operator cannot remake."""

import shutil
from pathlib import Path

import pytest

import edgefl
from deployment import PASSPHRASE, TINY_JOB, finish, patched, wait_for, write_rows

ALONE = {"round.min_devices": 1, "privacy.secure_sum": False}
UNMASKED = "round.min_devices=1", "privacy.secure_sum=false"
ROW = [{"x": 1, "y": 1}]


def test_a_useless_job_is_refused_however_often_it_is_tried_and_nothing_is_lost(
    deployment, tmp_path
):
    validation = write_rows(tmp_path / "validation.csv", 90, seed=5)
    deployment.init("round.min_devices=1")
    gateway = edgefl.Gateway(deployment.gateway)
    with pytest.raises(edgefl.EdgeflError, match=r"released no model yet\. --last-round"):
        gateway.export(tmp_path / "model")
    running = deployment.start_gateway()
    deployment.enrol("pi")
    device = deployment.start_device("pi")
    wait_for(lambda: deployment.status("pi")["release"] == 1 and gateway.status()["done"])

    useless = {"train.lr": 1e-9, "rounds": 1, **ALONE}
    for _ in range(2):
        gateway.new_job(tmp_path / "job.toml", validate=validation, settings=useless)
        wait_for(lambda: gateway.status()["done"])
        assert "its validation accuracy is" in gateway.status()["refusal"]
        assert deployment.status("pi")["release"] == 1
    renamed = tmp_path / "renamed.csv"
    renamed.write_text(validation.read_text().replace("south", "down"))
    gateway.new_job(tmp_path / "job.toml", validate=renamed, settings=useless)
    wait_for(lambda: gateway.status()["done"])
    assert "recall of the labels that both models have" in gateway.status()["refusal"]
    with pytest.raises(edgefl.EdgeflError, match="released no model: its validation"):
        gateway.export(tmp_path / "model")
    assert not (tmp_path / "model").exists()
    assert edgefl.Predictor(deployment.gateway / "job-1/release").score_file(validation).value > 0.9
    assert (deployment.gateway / "job-2/validation.csv").read_text() == validation.read_text()
    assert (
        edgefl.Predictor(deployment.gateway / "job-2/last-round").score_file(validation).value < 0.8
    )

    device.stop()
    wait_for(lambda: deployment.state_of("pi") == "stopped")
    running.kill()
    (deployment.gateway / "live.json").unlink()
    deployment.start_gateway()
    wait_for(lambda: gateway.status()["running"] and (deployment.gateway / "live.json").exists())
    status = gateway.status()
    assert (status["devices"][0]["state"], status["devices"][0]["release"]) == ("stopped", 1)
    assert status["present"] == 0


def test_a_backup_never_replaces_another_fleets(tmp_path, rows_file):
    (tmp_path / "job.toml").write_text(TINY_JOB)
    first, second = (edgefl.Gateway(tmp_path / name) for name in ("first", "second"))
    for gateway in (first, second):
        gateway.init(job=tmp_path / "job.toml", broker="mqtt://127.0.0.1:1", sample=rows_file)
    first.backup(tmp_path / "fleet.zip", passphrase=PASSPHRASE)
    first.backup(tmp_path / "fleet.zip", passphrase=PASSPHRASE)
    kept = (tmp_path / "fleet.zip").read_bytes()
    with pytest.raises(edgefl.EdgeflError, match=f"{first.status()['fleet']}, another fleet"):
        second.backup(tmp_path / "fleet.zip", passphrase=PASSPHRASE)
    assert (tmp_path / "fleet.zip").read_bytes() == kept


def test_a_fleet_too_small_for_device_level_noise_gets_no_job(tmp_path, rows_file):
    (tmp_path / "job.toml").write_text(TINY_JOB)
    noised = {"privacy.unit": "device", "privacy.epsilon": 8, **ALONE, "round.min_devices": 4}
    with pytest.raises(edgefl.EdgeflError, match="4 devices is too small"):
        edgefl.Gateway(tmp_path / "gateway").init(
            job=tmp_path / "job.toml",
            broker="mqtt://127.0.0.1:1",
            sample=rows_file,
            settings=noised,
        )
    assert not (tmp_path / "gateway").exists()


def test_a_rollback_crosses_jobs_and_flags_a_device_that_it_has_not_reached(deployment, tmp_path):
    deployment.init("round.min_devices=1", "round.quorum=1")
    gateway = edgefl.Gateway(deployment.gateway)
    deployment.start_gateway()
    deployment.enrol("pi")
    device = deployment.start_device("pi")

    def serves(release):
        wait_for(lambda: gateway.status()["devices"][0]["release"] == release)
        wait_for(lambda: gateway.status()["done"])
        return edgefl.Device(deployment.device("pi")).predict([{"x": 1, "y": 1}])

    first = serves(1)
    wider = {"model.width": 24, **ALONE, "release.margin": 1}
    gateway.new_job(tmp_path / "job.toml", sample=deployment.sample, settings=wider)
    assert serves(2) != first

    device.stop()
    wait_for(lambda: deployment.state_of("pi") == "stopped")
    assert gateway.rollback().release == 3
    wait_for(lambda: "release 2, which was withdrawn" in gateway.status()["devices"][0]["problem"])
    deployment.start_device("pi")
    assert serves(3) == first
    assert gateway.status()["devices"][0]["problem"] == ""
    with pytest.raises(edgefl.EdgeflError, match="no earlier release"):
        gateway.rollback()
    assert (deployment.gateway / "job-2/release").is_dir()


@pytest.mark.slow
def test_a_private_job_that_comes_back_trains_no_more(deployment, tmp_path):
    deployment.init("round.min_devices=1", "privacy.epsilon=8", "train.steps=2")
    gateway = edgefl.Gateway(deployment.gateway)
    deployment.start_gateway()
    deployment.enrol("pi")
    deployment.start_device("pi")
    wait_for(lambda: gateway.status()["done"])
    settings = {**ALONE, "release.margin": 1}
    gateway.new_job(tmp_path / "job.toml", sample=deployment.sample, settings=settings)
    wait_for(lambda: gateway.status()["done"])
    with pytest.raises(edgefl.EdgeflError, match="spend its epsilon again"):
        gateway.rollback(retrain=True)
    assert gateway.rollback().release == 3
    with pytest.raises(edgefl.EdgeflError, match="spend its epsilon again"):
        gateway.extend(1)
    wait_for(lambda: deployment.status("pi")["release"] == 3)


def test_a_rollback_reaches_a_device_that_was_away_until_after_the_next_job(deployment, tmp_path):
    unmasked = {"round.min_devices": 1, "privacy.secure_sum": False}
    deployment.init(*UNMASKED, "rounds=2", "round.release_every=1", "release.margin=1")
    gateway, pi = edgefl.Gateway(deployment.gateway), edgefl.Device(deployment.device("pi"))
    deployment.start_gateway()
    deployment.enrol("pi")
    finish(deployment.start_device("pi", "--until-done"))
    withdrawn = pi.predict(ROW)
    gateway.rollback()
    gateway.export(tmp_path / "good")
    good = edgefl.Predictor(tmp_path / "good").predict(ROW)
    assert good != withdrawn
    for bundle in (deployment.device("pi") / "releases").glob("1-*"):
        shutil.rmtree(bundle)
    gateway.pause()
    for _ in range(2):
        gateway.new_job(tmp_path / "job.toml", sample=deployment.sample, settings=unmasked)
        shutil.rmtree(deployment.gateway / "job-1", ignore_errors=True)

    def serves_the_good_one():
        status = deployment.status("pi")
        told = gateway.status()["devices"][0]
        return (status["release"], status["damaged"], told["release"]) == (3, [], 3)

    deployment.start_device("pi", trains=False)
    wait_for(serves_the_good_one)
    assert pi.predict(ROW) == good
    assert gateway.status()["devices"][0]["problem"] == ""

    graph = Path(deployment.status("pi")["bundle"], "model.onnx")
    graph.write_bytes(graph.read_bytes()[:100])
    wait_for(serves_the_good_one)
    assert pi.predict(ROW) == good
    assert not list(deployment.device("pi").glob("release.zip*"))


@pytest.mark.slow
def test_a_device_that_cannot_run_the_new_job_still_gets_the_rollback(deployment, tmp_path):
    deployment.init(*UNMASKED, "rounds=2", "round.release_every=1", "release.margin=1")
    gateway = edgefl.Gateway(deployment.gateway)
    deployment.start_gateway()
    deployment.enrol("pi")
    finish(deployment.start_device("pi", "--until-done"))
    gateway.rollback()
    unmasked = {"privacy.secure_sum": False}
    gateway.new_job(tmp_path / "job.toml", sample=deployment.sample, settings=unmasked)
    prelude = "from edgefl_models.errors import EdgeflError" + patched(
        "edgefl.uplink.membership.check_needs", "side_effect=EdgeflError('it is too old')"
    )
    deployment.start_after(prelude, "pi", "device", "run", deployment.device("pi"))
    wait_for(lambda: gateway.status()["devices"][0]["release"] == 3)
    assert deployment.state_of("pi") == "needs-upgrade"
    assert deployment.status("pi")["release_round"] == 1
