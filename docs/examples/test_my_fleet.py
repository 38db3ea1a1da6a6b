import pytest

from edgefl.harness.broker_check import check_broker
from edgefl.harness.faults import Faults

SMALL = ["rounds=2", "train.steps=2", "simulate.devices=2", "simulate.workers=1"]


@pytest.mark.parametrize("edgefl_broker", ["embedded", "mosquitto", "nats"], indirect=True)
def test_broker_will_carry_a_fleet(edgefl_broker):
    assert check_broker(edgefl_broker.url).ok


def test_devices_agree_over_a_bad_link(edgefl_fleet, edgefl_link):
    edgefl_link.faults = Faults(repeated=0.3, reordered=0.3, delay_s=0.01)
    fleet = edgefl_fleet(overrides=SMALL, link=edgefl_link)
    fleet.wait(timeout_s=200)

    assert edgefl_link.up.repeated > 0
    hashes = {fleet.weights_sha256(name) for name in fleet.names}
    assert hashes == {fleet.status()["weights_sha256"]}
