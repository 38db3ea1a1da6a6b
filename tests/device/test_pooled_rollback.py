import shutil

import pytest

from deployment import fail, in_process, succeed, wait_for
from edgefl import Device, Gateway


@pytest.mark.slow
def test_device_without_the_earlier_bundle_serves_nothing_under_its_name(deployment, rows_file):
    fleet = deployment
    settings = "method=pooled-experts model.name=moe model.experts=4 round.min_devices=2"
    fleet.init(*settings.split(), "rounds=1", "round.quorum=2", "train.steps=3")
    fleet.start_gateway()
    for name in "ab":
        fleet.enrol(name)
        fleet.start_device(name, "--share-experts")

    def all_serve(number):
        return all(fleet.status(name)["release_round"] == number for name in "ab")

    wait_for(lambda: all_serve(1) and fleet.status()["done"])
    earlier = fleet.status("b")["bundle"]
    in_process("gateway", "extend", fleet.gateway, 1)
    wait_for(lambda: all_serve(2) and fleet.status()["done"])
    shutil.rmtree(earlier)
    in_process("gateway", "rollback", fleet.gateway)
    wait_for(lambda: fleet.status("a")["release_round"] == 1)
    wait_for(lambda: "no bundle of round 1" in fleet.status("b")["problem"])
    assert fleet.status("b")["release"] is None
    assert "no bundle of round 1" in fail("device", "predict", fleet.device("b"), rows_file)
    out = fleet.folder / "model"
    assert "no bundle of round 1" in fail("device", "collect", fleet.device("b"), out)
    assert "round 1" in succeed("device", "collect", fleet.device("a"), out)


@pytest.mark.slow
def test_a_rollback_brings_a_pool_back_with_the_experts_that_its_hosts_set_aside(deployment):
    fleet, row = deployment, [{"x": 1, "y": 1}]
    settings = "method=pooled-experts model.name=moe model.experts=4 round.min_devices=2"
    fleet.init(*settings.split(), "rounds=1", "round.quorum=2", "train.steps=3")
    fleet.start_gateway()
    for name in "ab":
        fleet.enrol(name)
        fleet.start_device(name, "--share-experts")
    gateway, b = Gateway(fleet.gateway), Device(fleet.device("b"))

    def all_serve(number):
        return all(fleet.status(n)["release"] == number for n in "ab") and fleet.status()["done"]

    wait_for(lambda: all_serve(1))
    own, bundle, hosted = b.predict(row), b.status()["bundle"], fleet.status()["hosted_experts"]
    plain = {"rounds": 1, "round.min_devices": 2, "privacy.secure_sum": False}
    gateway.new_job(fleet.folder / "job.toml", sample=fleet.sample, settings=plain)
    wait_for(lambda: all_serve(2))
    shutil.rmtree(bundle)
    gateway.rollback()
    wait_for(lambda: all_serve(3))
    assert b.predict(row) == own and fleet.status()["hosted_experts"] == hosted
    assert not list((b.folder / "earlier-jobs").iterdir())
