import json
import math
import signal

import pytest

from edgefl.cli.audit import audit
from edgefl.job.file import load_job
from edgefl.methods.split.settings import SplitSettings
from edgefl_models.errors import EdgeflError
from notes_data import JOB, write_notes_job


@pytest.fixture(autouse=True)
def own_signal_handler():
    """The command runs in this process, which spares loading torch again."""
    before = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, before)


def test_a_split_audit_ranks_defences_and_prints_lines_that_a_job_takes(tmp_path, browser, capfd):
    job = write_notes_job(tmp_path)
    audit(job, ["simulate.workers=2", "train.steps=1"], tmp_path / "out", 0.001, ["laplace"])
    printed, progress = capfd.readouterr()
    assert "trial 4/4" in progress and "Traceback" not in progress

    found = json.loads((tmp_path / "out/audit.json").read_text())
    assert len({(r["measure"], r["defence"], r.get("strength")) for r in found["results"]}) == 20
    by_attack = {(result["measure"], result.get("strength")): result for result in found["results"]}
    for attack in ("vanilla-inversion", "relaxed-inversion", "bisr"):
        undefended, noised = by_attack[attack, None], by_attack[attack, 4]
        assert undefended["recovery"] > 0.9 and undefended["control"] < 0.2, attack
        assert noised["recovery"] < 0.5, attack  # about 0.1, under noise that has no seed
    assert found["ranking"][-1]["setting"]["defence"] == "none"
    job.write_text(JOB + printed[printed.index("[split]") : printed.index("Report:")])
    chosen, best = SplitSettings.of(load_job(job)), found["ranking"][0]["setting"]
    assert best == {"defence": chosen.defence, "strength": chosen.strength}
    assert best in [trial["setting"] for trial in found["confirmed"]]

    browser.get((tmp_path / "out/audit.html").as_uri())
    assert len(browser.find_elements("css selector", "svg circle")) == 4
    recovered = browser.find_element("tag name", "mark").text
    assert recovered and recovered in (tmp_path / "notes.csv").read_text()
    assert not browser.get_log("browser")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"defences": ["fog"]}, "Choose from: laplace"),
        ({"minutes": math.nan}, "Give more than 0"),
        ({"defences": ["mid"], "overrides": ["method=federated"]}, 'is for method "split"'),
        ({"minutes": 1, "overrides": ["method=federated"]}, "is for methods"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(tmp_path, options, cause):
    with pytest.raises(EdgeflError, match=cause):
        audit(write_notes_job(tmp_path), out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
