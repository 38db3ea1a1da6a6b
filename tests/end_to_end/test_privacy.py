import json
import random
from itertools import product

import pytest

from deployment import TINY_JOB, fail, finish, in_process, run, succeed, wait_for


def test_a_ledger_outlasts_a_kill_and_a_job_and_the_ceiling_stops_the_next(deployment):
    deployment.init("privacy.epsilon=4", "rounds=4", "round.min_devices=1", "train.steps=4")
    deployment.start_gateway()
    deployment.enrol("pi")
    device = deployment.start_device("pi", "--max-epsilon", 4.5)
    wait_for(lambda: deployment.status()["round"] >= 1)
    device.kill()
    charges = deployment.status("pi")["privacy"]["jobs"][0]["charges"]
    device = deployment.start_device("pi", "--until-done")
    finish(device)
    own = deployment.status("pi")
    assert 2 < own["epsilon"] <= 4  # how near depends on the noise in the count of records
    paid = own["privacy"]["jobs"][0]["charges"]
    assert charges and paid[: len(charges)] == charges
    assert sum(each["steps"] == 4 for each in paid) >= 4
    assert [record["loss"] for record in deployment.status()["history"]] == [None] * 4
    assert "The owner's ceiling: epsilon 4.5" in succeed(
        "device", "status", deployment.device("pi")
    )

    device = deployment.start_device("pi")
    for settings, why in ((["--set=privacy.epsilon=4"], "would pass"), ([], "allows only")):
        job = ("--job", deployment.folder / "job.toml", "--sample", deployment.sample)
        in_process("gateway", "new-job", deployment.gateway, *job, *settings)
        wait_for(lambda why=why: why in json.dumps(deployment.status()["devices"]))
        assert deployment.status()["round"] == 0
        assert deployment.status("pi")["privacy"]["total"] == own["privacy"]["total"]


@pytest.mark.slow
def test_device_level_privacy_reports_its_epsilon(tmp_path, rows_file):
    private = (
        '[privacy]\nsecure_sum = false\nunit = "device"\nepsilon = 1000\nmethod = "dp-blur-lus"\n'
    )
    (tmp_path / "job.toml").write_text(TINY_JOB + private + "[simulate]\nworkers = 1\n")
    done = run("simulate", "job.toml", "--train", rows_file, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert 990 < json.loads((tmp_path / "edgefl-out/report.json").read_text())["epsilon"] <= 1000


NOISE_JOB = """
rounds = 3
[data]
train = "noise.csv"
[model]
width = 32
layers = 1
[train]
steps = 12
batch = 16
lr = 0.01
[simulate]
devices = 4
partition = "dirichlet:0.3"
"""


@pytest.fixture
def noise_job(tmp_path):
    """Labels that follow from nothing, so that all that is learned is learned by heart."""
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghij", k=3)) for _ in range(400)]
    rows = [f"{' '.join(draw.choices(words, k=6))},<b>{draw.randrange(8)}" for _ in range(400)]
    (tmp_path / "noise.csv").write_text("\n".join(["text,label", *rows, ""]))
    (tmp_path / "job.toml").write_text(NOISE_JOB)
    return tmp_path / "job.toml"


def test_the_audit_finds_what_a_job_leaks_and_shows_it_in_a_browser(noise_job, tmp_path, browser):
    printed = in_process("audit", noise_job, "--out", tmp_path / "out")
    assert {file.stat().st_mode & 0o077 for file in (tmp_path / "out").iterdir()} == {0}
    results = json.loads((tmp_path / "out/audit.json").read_text())["results"]
    found = {(result["measure"], result["defence"]): result for result in results}
    measures = "membership", "tokens", "labels"
    assert set(found) == set(product(measures, ("none", "secure-sum", "differential-privacy")))
    # Secure aggregation hides the updates, and leaves the released model as telling as it was.
    for key in [*product(measures, ["none"]), ("membership", "secure-sum")]:
        assert found[key]["leaks"] and found[key]["control"] <= found[key]["chance"], key
    assert found["tokens", "secure-sum"]["recovery"] < found["tokens", "none"]["recovery"] / 2
    # The noise has no seed, and one guess in a hundred passes `chance`. This is 5.8 deviations.
    for measure in ("membership", "tokens"):
        private = found[measure, "differential-privacy"]
        limit = 2.5 * private["chance"]
        assert abs(2 * private["auc"] - 1) < limit < found[measure, "none"]["recovery"], measure
    assert "no proof of privacy" in printed

    browser.get((tmp_path / "out/audit.html").as_uri())
    assert len(browser.find_elements("css selector", ".gauge")) == 9
    assert "Leaks" in browser.find_element("tag name", "main").text
    assert not browser.get_log("browser")


def test_an_audit_that_cannot_run_says_why_and_writes_nothing(noise_job, tmp_path):
    for options, cause in (
        (["--set", "method=local"], 'Set method to "federated"'),
        (["--out", noise_job], "must name a folder"),
    ):
        assert cause in fail("audit", noise_job, *options, cwd=tmp_path)
    assert not (tmp_path / "edgefl-out").exists()
