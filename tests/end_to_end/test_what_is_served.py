"""What a fleet serves outlives the job that made it, and so does what an operator cannot remake."""

import shutil

import pytest

import edgefl
from deployment import PASSPHRASE, TINY_JOB, wait_for, write_rows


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

    useless = {"train.lr": 1e-9, "rounds": 1, "round.min_devices": 1}
    for _ in range(2):
        gateway.new_job(tmp_path / "job.toml", validate=validation, settings=useless)
        wait_for(lambda: gateway.status()["done"])
        assert "its validation accuracy is" in gateway.status()["refusal"]
        assert deployment.status("pi")["release"] == 1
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
    noised = {"privacy.unit": "device", "privacy.epsilon": 8, "round.min_devices": 4}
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
    wider = {"model.width": 24, "round.min_devices": 1, "release.margin": 1}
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
    settings = {"round.min_devices": 1, "release.margin": 1}
    gateway.new_job(tmp_path / "job.toml", sample=deployment.sample, settings=settings)
    wait_for(lambda: gateway.status()["done"])
    with pytest.raises(edgefl.EdgeflError, match="spend its epsilon again"):
        gateway.rollback(retrain=True)
    assert gateway.rollback().release == 3
    with pytest.raises(edgefl.EdgeflError, match="spend its epsilon again"):
        gateway.extend(1)
    wait_for(lambda: deployment.status("pi")["release"] == 3)


@pytest.mark.slow
def test_a_plain_copy_that_is_put_back_names_the_remedy_which_works(deployment, tmp_path):
    deployment.init("round.min_devices=1", "round.release_every=1", "release.margin=1")
    gateway = edgefl.Gateway(deployment.gateway)
    running = deployment.start_gateway()
    deployment.enrol("pi")
    running.stop()
    shutil.copytree(deployment.gateway, tmp_path / "copy")
    running = deployment.start_gateway()
    deployment.start_device("pi")
    wait_for(lambda: gateway.status()["done"])
    running.stop()
    shutil.rmtree(deployment.gateway)
    (tmp_path / "copy").rename(deployment.gateway)

    running = deployment.start_gateway()
    wait_for(lambda: "edgefl gateway restore" in gateway.status()["devices"][0]["problem"])
    running.stop()
    gateway.backup(tmp_path / "fleet.zip", passphrase=PASSPHRASE)
    shutil.rmtree(deployment.gateway)
    gateway.restore(tmp_path / "fleet.zip", passphrase=PASSPHRASE)
    deployment.start_gateway()
    wait_for(lambda: gateway.status()["done"])
    assert gateway.status()["devices"][0]["problem"] == ""


def test_a_restore_never_spends_the_fleets_epsilon_again(tmp_path, rows_file):
    (tmp_path / "job.toml").write_text(TINY_JOB)
    noised = {"privacy.unit": "device", "privacy.epsilon": 8, "round.min_devices": 2000}
    lost, restored = (edgefl.Gateway(tmp_path / name) for name in ("lost", "restored"))
    lost.init(
        job=tmp_path / "job.toml", broker="mqtt://127.0.0.1:1", sample=rows_file, settings=noised
    )
    lost.backup(tmp_path / "fleet.zip", passphrase=PASSPHRASE)
    with pytest.raises(edgefl.EdgeflError, match="Restore with --last-round N"):
        restored.restore(tmp_path / "fleet.zip", passphrase=PASSPHRASE)
    assert not (tmp_path / "restored").exists()
    restored.restore(tmp_path / "fleet.zip", passphrase=PASSPHRASE, last_round=2)
    assert 5 < restored.status()["epsilon"] < 8
