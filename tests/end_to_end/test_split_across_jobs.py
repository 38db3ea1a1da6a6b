"""A split release needs the gateway's part, which must outlive its job and the gateway's keys."""

import shutil

import pytest

import edgefl
from deployment import finish, wait_for

ROW = [{"x": 1, "y": 1}]
SPLIT = {"method": "split", "rounds": 1, "train.steps": 3, "round.min_devices": 1}


@pytest.mark.slow
def test_a_split_release_answers_across_jobs_keys_and_a_rollback(deployment, tmp_path):
    deployment.init(*(f"{key}={value}" for key, value in SPLIT.items()))
    gateway, pi = edgefl.Gateway(deployment.gateway), edgefl.Device(deployment.device("pi"))
    deployment.start_gateway()
    deployment.enrol("pi")
    finish(deployment.start_device("pi", "--until-done"))
    first, kept_open = pi.predict(ROW), pi.predictor()
    assert kept_open.predict(ROW) == first

    gateway.rotate()  # of which no `device run` tells the device
    assert kept_open.predict(ROW) == first and pi.predict(ROW) == first

    def new_job(**settings):
        gateway.new_job(tmp_path / "job.toml", sample=deployment.sample, settings=settings)
        job = gateway.status()["job"]
        wait_for(lambda: deployment.status("pi")["job"] == job)

    device = deployment.start_device("pi")
    gateway.pause()
    new_job(**SPLIT, **{"model.width": 16})
    assert pi.predict(ROW) == first
    new_job(**{"privacy.secure_sum": False, "round.min_devices": 1, "release.margin": 1})
    shutil.rmtree(deployment.gateway / "job-1")
    shutil.rmtree(deployment.status("pi")["bundle"])
    wait_for(lambda: not deployment.status("pi")["damaged"])
    assert pi.predict(ROW) == first

    gateway.resume()
    wait_for(lambda: deployment.status("pi")["release"] == 2 and gateway.status()["done"])
    assert pi.predict(ROW) != first
    gateway.rollback()
    wait_for(lambda: deployment.status("pi")["release"] == 3)
    assert pi.predict(ROW) == first

    device.stop()
    gateway.revoke("pi")
    with pytest.raises(edgefl.EdgeflError, match="refuses: this device was revoked"):
        pi.predict(ROW)
    deployment.invite("pi", "--replace")
    with pytest.raises(edgefl.EdgeflError, match="invite --replace` has revoked this device"):
        pi.predict(ROW)
    edgefl.Device(deployment.device("new-pi")).enrol(deployment.invite("pi"))
    with pytest.raises(edgefl.EdgeflError, match="invite --replace` has revoked this device"):
        pi.predict(ROW)
