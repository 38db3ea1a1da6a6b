"""A 20 MB update and a 20 MB step, each cut five times on its way."""

from typing import Any

from benchmarks.faults.site import GATEWAY, Site, open_site
from edgefl.harness.faults import Faults
from edgefl.harness.faulty_lane import Traffic
from edgefl.harness.faulty_link import FaultyLink
from edgefl_models.package import ModelPackage

CUTS = 5
MAX_EXTRA = 0.1
SLOW = Faults(bytes_per_s=2_000_000, delay_s=0.01)
FIVE_MILLION_WEIGHTS = "model.width=320", "model.layers=4"


def measure_transfer() -> dict[str, Any]:
    """Counts all MQTT bytes on the device's link in that direction, its start-up included."""
    with open_site(devices=1) as site, FaultyLink(site.broker.url, SLOW) as link:
        settings = "rounds=1", "exchange.codec=none", "train.steps=1", "train.batch=2"
        site.found(*settings, *FIVE_MILLION_WEIGHTS, route=link.url)
        size = 4 * ModelPackage(site.folder / GATEWAY / "job-1" / "kit").trainable_parameters
        site.start_all()
        for traffic in (link.up, link.down):
            _cut_along(site, link, traffic, size)
        site.wait_until_served()
        same = len({site.status(name)["weights_sha256"] for name in site.running}) == 1
        extra = {"up": link.up.wire_bytes / size - 1, "down": link.down.wire_bytes / size - 1}
    return {
        "met": same and max(extra.values()) <= MAX_EXTRA,
        "message_bytes": size,
        "cuts_each_way": CUTS,
        "extra_share": {way: round(share, 4) for way, share in extra.items()},
    }


def _cut_along(site: Site, link: FaultyLink, traffic: Traffic, size: int) -> None:
    def wait_for(amount: float) -> None:
        site.wait(lambda: traffic.wire_bytes >= amount)

    for cut in range(1, CUTS + 1):
        wait_for(size * cut / (CUTS + 1))
        link.cut()
        link.restore()
