import json

import pytest

from deployment import fail, run
from edgefl.job_file import load_job
from notes_data import JOB, write_notes_job


def test_a_split_audit_ranks_defences_and_prints_lines_that_a_job_takes(tmp_path, browser):
    job = write_notes_job(tmp_path)
    options = "--defence=laplace", "--minutes=0.001", "--set=simulate.workers=2"
    done = run("audit", job, *options, cwd=tmp_path)
    assert done.returncode == 0 and "trial 4/4" in done.stderr, done.stderr

    found = json.loads((tmp_path / "edgefl-out/audit.json").read_text())
    assert len({(r["measure"], r["defence"], r.get("strength")) for r in found["results"]}) == 20
    assert all(0 <= result["recovery"] <= 1 for result in found["results"])
    job.write_text(JOB + done.stdout[done.stdout.index("[split]") : done.stdout.index("Report:")])
    chosen, best = load_job(job, ()).split, found["ranking"][0]["setting"]
    assert best == {"defence": "laplace", "strength": chosen.strength}
    assert best in [trial["setting"] for trial in found["confirmed"]]

    browser.get((tmp_path / "edgefl-out/audit.html").as_uri())
    assert len(browser.find_elements("css selector", "svg circle")) == 4
    assert browser.find_element("tag name", "mark").text in (tmp_path / "notes.csv").read_text()
    assert not browser.get_log("browser")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--defence=fog"], "Choose from: laplace"),
        (["--minutes=nan"], "Give more than 0"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(tmp_path, options, cause):
    assert cause in fail("audit", write_notes_job(tmp_path), *options, cwd=tmp_path)
    assert not (tmp_path / "edgefl-out").exists()
