"""The dashboard of a real gateway, with real devices, in a browser."""

import shutil

import pytest

from dashboard_page import DashboardPage
from deployment import Deployment, in_process, patched, wait_for
from edgefl.harness.brokers import free_port, is_listening

pytestmark = pytest.mark.slow

UNMASKED = "privacy.secure_sum=false"


class Operator(DashboardPage):
    """Watches a deployment's page, and gives its gateway commands."""

    def __init__(self, browser, fleet):
        super().__init__(browser)
        self.fleet, self.port = fleet, free_port()

    def start_gateway(self, width=1200):
        self.gateway = self.fleet.start_gateway("--http", self.port)
        wait_for(lambda: is_listening(self.port))
        token = (self.fleet.gateway / "dashboard.token").read_text().strip()
        self.visit(f"http://127.0.0.1:{self.port}/", token, width)

    def command(self, name, *arguments):
        in_process("gateway", name, self.fleet.gateway, *arguments)

    def row(self, name):
        return next(row for row in self.texts("#devices tbody") if row.startswith(f"{name} "))

    def release_of(self, name):
        names, releases = (
            self.texts(f"#devices td[data-title={t}]") for t in ("Device", "Release")
        )
        return releases[names.index(name)]

    def figure(self, title):
        return next(each for each in self.texts("#figures > div") if each.startswith(title))


@pytest.fixture
def operator(browser, deployment):
    yield Operator(browser, deployment)
    browser.get("about:blank")


def start_devices(fleet, *names):
    for name in names:
        fleet.enrol(name)
    return [fleet.start_device(name) for name in names]


def test_page_follows_a_fleet_through_stops_restarts_a_rollback_and_a_new_job(operator, rows_file):
    fleet, page = operator.fleet, operator
    rounds = "rounds=2", "round.release_every=1", "round.min_devices=2", "round.quorum=1"
    fleet.init(*rounds, "release.margin=1", UNMASKED, options=["--validate", rows_file])
    page.start_gateway(width=360)
    fleet.invite("porch")
    page.wait_for("#devices", "To enrol it, give its token to edgefl device run")
    _, shed = start_devices(fleet, "barn", "shed")
    page.wait_for("#served", "release 2 on 2")
    score = f"{fleet.status()['history'][-1]['score']:.4f}"
    assert page.figure("Validation").endswith(f"{score} at round 2")
    assert score in page.texts("#releases tbody")[0] and not page.overflows()
    page.wait_for("#round", "done")

    shed.stop()
    page.wait_for("#trouble", "Needs attention: shed")
    assert page.all("#trouble")[0].rect["y"] < 150
    last_round = page.figure("Last round")
    page.gateway.kill()
    page.wait_for("#link", "Not live")
    page.start_gateway()
    page.wait_for("#devices", "barn idle")
    assert page.row("shed").startswith("shed stopped") and page.release_of("shed") == "2"
    assert page.figure("Last round") == last_round

    page.command("revoke", "porch")
    page.wait_for("#figures", "1 of 2")
    page.command("rollback")
    page.wait_for("#served", "release 3 on 1, release 2 on 1")
    page.wait_for("#devices", "It still serves release 2, which was withdrawn.")
    assert page.figure("Current release") == "Current release 3 from round 1"

    page.command("pause")
    page.command("extend", 1)
    page.wait_for("#round", "paused")
    assert page.texts("#round p code") == ["edgefl gateway resume"]
    page.command("resume")
    page.wait_for("#round", "Round 3 of 3")  # with no wait for the round's deadline
    page.wait_for("#served", "release 4 on 1")
    assert page.row("shed").startswith("shed stopped")

    useless = ("--set=rounds=1", "--set=train.lr=1e-9", "--set=round.quorum=1", f"--set={UNMASKED}")
    files = "--job", fleet.folder / "job.toml", "--sample", fleet.sample, "--validate", rows_file
    page.command("new-job", *files, *useless)
    page.wait_for("#releases", "refused")
    page.wait_for("#figures", "Current release 4 from an earlier job")
    page.wait_for("#round", "done, last model refused")
    assert (page.release_of("barn"), page.release_of("shed")) == ("4", "2")


@pytest.mark.parametrize("broker_kind", ["embedded", "mosquitto"], indirect=True)
def test_page_names_a_hot_board_bad_data_a_copy_and_a_lost_broker(operator, broker, tmp_path):
    fleet, page = operator.fleet, operator
    fleet.init("privacy.epsilon=8", UNMASKED)
    page.start_gateway()
    page.wait_for("#served", "Privacy for each record: epsilon at most 8")
    (fleet.folder / "wrong.csv").write_text("x,side\n1,north\n")
    for name in ("attic", "cellar", "twin", "wrong"):
        fleet.enrol(name)
    for name, millidegrees in (("attic", 80_000), ("cellar", 79_000)):
        (zone := tmp_path / f"{name}-board/thermal_zone0").mkdir(parents=True)
        (zone / "temp").write_text(f"{millidegrees}\n")
        zones = f"__import__('pathlib').Path({str(zone.parent)!r})"
        board = patched("edgefl_device.allowance.THERMAL_ZONES", zones)
        fleet.start_after(board, name, "device", "run", fleet.device(name), *fleet.allowing())
    fleet.start_device("wrong")
    shutil.copytree(fleet.device("twin"), fleet.device("copy"))
    for folder in ("twin", "copy"):
        fleet.start_device(folder, trains=False)
    for words in ("80 °C", "79 °C", "Two live copies", "it ended with an error"):
        page.wait_for("#devices", words)
    assert page.texts("#trouble") == ["Needs attention: attic, twin, wrong"]
    assert page.texts("tbody:has(.badge.good) td.name") == ["cellar"]
    assert page.texts("#devices b.warn") == ["80 °C"]
    page.wait_for("#figures", "3 more with no data")

    broker.kill()
    page.wait_for("#alert", "Cannot use the broker")
    assert page.all("header .good, #round .good, #round .busy") == []


def test_page_says_that_a_pool_has_lost_a_hosts_experts(operator):
    fleet, page = operator.fleet, operator
    fleet.init(
        "method=pooled-experts",
        "model.name=moe",
        "model.experts=4",
        "rounds=1",
        "round.min_devices=2",
    )
    page.start_gateway()
    _, second = start_devices(fleet, "a", "b")
    page.wait_for("#served", "release 1 on 2")
    second.stop()
    page.wait_for("#served", "expert(s) of b are out of reach, as it is stopped")


def test_page_shows_a_paused_region_as_paused(operator):
    root, page = operator.fleet, operator
    root.init(UNMASKED)
    page.start_gateway()
    (root.folder / "north").mkdir()
    north = root.enter_context(Deployment(root.folder / "north", root.broker_url))
    (token := root.folder / "north.token").write_text(root.invite("north"))
    in_process("gateway", "init", north.gateway, "--broker", root.broker_url, "--root", token)
    north.start_gateway()
    page.wait_for("#devices", "north idle")
    in_process("gateway", "pause", north.gateway)
    page.wait_for("#devices", "north paused")
