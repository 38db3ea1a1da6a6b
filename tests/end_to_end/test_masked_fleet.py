"""The default privacy, by the commands that an operator types. No owner has granted anything."""

import pytest

from deployment import Deployment, fail, finish, in_process, succeed, wait_for
from edgefl.harness.faults import Faults
from edgefl.harness.faulty_link import FaultyLink


class MaskedDeployment(Deployment):
    grants = defaults = ()


@pytest.fixture
def fleet(tmp_path, broker):
    with MaskedDeployment(tmp_path, broker.url) as deployment:
        yield deployment


def devices_by_round(party):
    return [record["devices"] for record in party.status()["history"]]


def test_a_job_for_two_devices_is_refused_with_the_setting_that_allows_it(fleet):
    for key in ("min_devices", "quorum"):
        with pytest.raises(Exception, match=f"round.{key} is 2.*3 devices.*secure_sum = false"):
            fleet.init(f"round.{key}=2")
    assert not fleet.gateway.exists()


def test_a_default_fleet_waits_for_a_third_device_and_then_counts_all_in_every_round(fleet):
    fleet.init()
    gateway = fleet.start_gateway()
    for name in ("a", "b"):
        fleet.enrol(name)
        fleet.start_device(name)
    wait_for(lambda: "secure aggregation needs 3" in fleet.status()["waiting_for"])
    assert "privacy.secure_sum = false" in gateway.log.read_text()
    for name in ("c", "d"):
        fleet.enrol(name)
    for name in ("c", "d"):
        fleet.start_device(name)
    wait_for(lambda: all(fleet.status(name)["done"] for name in "abcd"))
    in_process("gateway", "extend", fleet.gateway, 2)
    wait_for(lambda: all(fleet.status(name)["release_round"] == 5 for name in "abcd"))
    assert devices_by_round(fleet)[3:] == [4, 4]
    assert fleet.status("a")["weights_sha256"] == fleet.status()["weights_sha256"]


@pytest.mark.slow
def test_kills_change_no_bit_and_masks_change_none_either(tmp_path, broker):
    def final_weights(name, *settings, kills=()):
        (tmp_path / name).mkdir()
        with FaultyLink(broker.url) as link, MaskedDeployment(tmp_path / name, link.url) as fleet:
            fleet.grants = ("updates",) if settings else ()
            fleet.init("rounds=6", "round.quorum=3", *settings)
            running = {"gateway": fleet.start_gateway()}
            for device in "abc":
                fleet.enrol(device)
            link.faults = Faults(delay_s=0.05 if kills else 0)
            running |= {device: fleet.start_device(device) for device in "abc"}
            for done, party in enumerate(kills, 1):
                wait_for(lambda done=done: fleet.status()["round"] >= done)
                running[party].kill()
                running[party] = (
                    fleet.start_gateway() if party == "gateway" else fleet.start_device(party)
                )
            wait_for(lambda: fleet.status()["done"])
            return fleet.status()["weights_sha256"]

    unmasked = final_weights("plain", "privacy.secure_sum=false", "exchange.codec=shared")
    assert final_weights("killed", kills=("gateway", "a", "gateway", "b")) == unmasked


@pytest.mark.slow
def test_each_region_opens_its_own_sum_and_the_root_takes_their_means(fleet):
    def region_of(name, by=succeed):
        (fleet.folder / name).mkdir(exist_ok=True)
        region = fleet.enter_context(MaskedDeployment(fleet.folder / name, fleet.broker_url))
        init = ("gateway", "init", region.gateway, "--broker", fleet.broker_url, "--root", "-")
        return region, by(*init, input=fleet.invite(name, "--replace"))

    fleet.init()
    fleet.start_gateway()
    assert "round.regions = true" in region_of("north", by=fail)[1]
    options = "--job", fleet.folder / "job.toml", "--sample", fleet.sample
    in_process(
        "gateway",
        "new-job",
        fleet.gateway,
        *options,
        "--set=round.regions=true",
        "--set=round.quorum=2",
    )
    regions = [region_of(name)[0] for name in ("north", "south")]
    for region in regions:
        region.start_gateway()
        for name in "abc":
            region.enrol(name)
    boards = [region.start_device(name, "--until-done") for region in regions for name in "abc"]
    for board in boards:
        finish(board)
    assert devices_by_round(fleet) == [2] * 3
    assert [devices_by_round(region) for region in regions] == [[3] * 3] * 2
    assert regions[0].status("a")["weights_sha256"] == fleet.status()["weights_sha256"]
    answers = succeed("device", "predict", regions[1].device("a"), fleet.sample)
    assert all(answers.count(label) >= 18 for label in ("north", "east", "south"))


@pytest.mark.slow
def test_a_regions_device_sends_no_single_update_until_its_owner_allows_it(fleet):
    fleet.init("privacy.secure_sum=false", "round.min_devices=1")
    fleet.start_gateway()
    (fleet.folder / "north").mkdir()
    region = fleet.enter_context(MaskedDeployment(fleet.folder / "north", fleet.broker_url))
    init = "gateway", "init", region.gateway, "--broker", fleet.broker_url, "--root", "-"
    succeed(*init, input=fleet.invite("north"))
    region.start_gateway()
    region.enrol("a")
    region.start_device("a")
    wait_for(lambda: "allow DIR updates" in region.status()["devices"][0]["problem"])
    wait_for(lambda: region.status("a")["missing_grants"] == ["updates"])
    assert fleet.status()["round"] == 0
    in_process("device", "allow", region.device("a"), "updates")
    wait_for(lambda: fleet.status()["done"])
    assert devices_by_round(fleet) == [1] * 3
