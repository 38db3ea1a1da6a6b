"""A root and its regions, by the commands that an operator types."""

import msgspec
import pytest

from deployment import UNMASKED, Deployment, fail, finish, succeed, wait_for
from edgefl import Device, Gateway, Predictor
from edgefl.job.file import load_job
from edgefl.wire.messages import Offer
from edgefl_gateway.region.adoption import own_settings, regional_job
from edgefl_models.errors import EdgeflError


def region_of(root, name, *options):
    (root.folder / name).mkdir()
    region = root.enter_context(Deployment(root.folder / name, root.broker_url))
    init = ("gateway", "init", region.gateway, "--broker", root.broker_url)
    succeed(*init, "--root", "-", *options, input=root.invite(name))
    return region


def test_regions_follow_their_root_through_a_kill_more_rounds_and_a_rollback(deployment):
    root = deployment
    budgets = "model.width=16", "exchange.kb_up=1.5", "exchange.kb_down=2"
    root.init("round.quorum=2", "round.release_every=3", "release.margin=1", *budgets)
    root.start_gateway()
    north, south = region_of(root, "north", "--set=round.quorum=1"), region_of(root, "south")
    gateways = [region.start_gateway() for region in (north, south)]
    for region in (north, south):
        region.enrol("board")
        region.start_device("board")

    def everyone_serves(number):
        parties = [root.status(), north.status("board"), south.status("board")]
        return all(party["release_round"] == number for party in parties) and parties

    wait_for(lambda: root.status()["round"] >= 1)
    gateways[0].kill()
    gateways[0] = north.start_gateway()
    wait_for(lambda: everyone_serves(3))
    succeed("gateway", "extend", root.gateway, 2)
    parties = wait_for(lambda: everyone_serves(5))
    assert len({party["weights_sha256"] for party in parties}) == 1
    assert [device["name"] for device in parties[0]["devices"]] == ["north", "south"]
    assert [record["devices"] for record in parties[0]["history"]] == [2] * 5

    last = north.status()["history"][-1]
    assert last["down_bytes"] > last["up_bytes"] / 2  # its step is counted
    board, both_regions = (min(r["up_bytes"] for r in p.status()["history"]) for p in (south, root))
    assert 1500 < board < 2500 and 6000 < both_regions < 9000  # budgets, and their envelopes
    assert "Run this command at the root" in fail("gateway", "rollback", north.gateway)
    succeed("gateway", "rollback", root.gateway)
    wait_for(lambda: everyone_serves(3))
    succeed("gateway", "pause", north.gateway)
    wait_for(lambda: root.state_of("north") == "paused")
    gateways[1].stop()
    assert "Done: round 5" in finish(south.start_gateway("--until-done"))

    used = root.invite("west")
    root.invite("west")
    (token_file := root.folder / "used.token").write_text(used, encoding="utf-8-sig")
    west = ("gateway", "init", root.folder / "west", "--broker", root.broker_url)
    assert "replaced by a newer one" in fail(*west, "--root", token_file)
    assert not list(root.folder.glob("*west*"))


@pytest.mark.slow
def test_rollbacks_that_cross_jobs_reach_the_devices_of_a_region(deployment):
    root, row = deployment, [{"x": 1, "y": 1}]
    settings = {"rounds": 2, "round.release_every": 1, "release.margin": 1}
    settings |= {"round.min_devices": 1, "privacy.secure_sum": False}
    root.init(*(f"{key}={str(value).lower()}" for key, value in settings.items()))
    root.start_gateway()
    north = region_of(root, "north", "--set=round.min_devices=1")
    region = north.start_gateway()
    north.enrol("board")
    finish(north.start_device("board", "--until-done"))
    gateway, board = Gateway(root.gateway), Device(north.device("board"))
    withdrawn = board.predict(row)
    region.stop()

    gateway.rollback()
    gateway.export(root.folder / "good")
    good = Predictor(root.folder / "good").predict(row)
    assert good != withdrawn
    gateway.pause()
    wider = settings | {"rounds": 1, "model.width": 16}
    gateway.new_job(root.folder / "job.toml", sample=root.sample, settings=wider)
    north.start_gateway()
    north.start_device("board")

    def serves(number):
        at_the_root, in_the_region = (party.status()["devices"][0] for party in (root, north))
        own = board.status()["release"]
        return own and (at_the_root["release"], in_the_region["release"]) == (number, own)

    wait_for(lambda: serves(3) and board.predict(row) == good)
    gateway.resume()
    wait_for(lambda: serves(4) and gateway.status()["done"] and board.predict(row) != good)
    assert gateway.rollback().release == 5
    wait_for(lambda: serves(5) and board.status()["job"] == 3 and board.predict(row) == good)
    assert [party.status()["devices"][0]["problem"] for party in (root, north)] == ["", ""]


def offer_of(job):
    return Offer(msgspec.json.encode(job), bytes(32), 0)


@pytest.mark.parametrize(
    "settings",
    [
        "method=one-shot",
        "privacy.unit=device privacy.epsilon=1",
        "round.buffer=2",
        "round.new_rows=5",
    ],
)
def test_job_that_cannot_pass_through_a_region_is_refused_by_its_key(settings):
    with pytest.raises(EdgeflError, match=f"has {settings.partition('=')[0]}"):
        regional_job(offer_of(load_job(None, [UNMASKED, *settings.split()])), {})


def test_region_counts_its_own_devices_and_closes_before_its_root():
    root = load_job(None, ["round.regions=true", "round.quorum=2", "round.deadline_s=100"])
    own = regional_job(offer_of(root), own_settings(["round.sample=50"])).round
    assert (own.quorum, own.min_devices, own.sample, own.deadline_s) == (None, None, 50, 80)
    with pytest.raises(EdgeflError, match="needs a sum of 3 devices"):
        regional_job(offer_of(root), own_settings(["round.quorum=2"]))
    with pytest.raises(EdgeflError, match="takes its job from the root"):
        own_settings(["train.lr=0.1"])
