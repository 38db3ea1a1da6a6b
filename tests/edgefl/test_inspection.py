import json

import pytest
from typer.testing import CliRunner

from deployment import fail
from edgefl.cli import app
from edgefl.job.file import load_job
from edgefl.simulation.preparation import DEMO_JOB, prepare


def test_inspect_accounts_for_every_column(tmp_path):
    rows = (f"{n},{-9999 if n == 4 else n % 7},l{n % 2}\n" for n in range(40))
    (path := tmp_path / "data.csv").write_text("seq,x,label\n" + "".join(rows))
    found = json.loads(CliRunner().invoke(app, ["inspect", str(path), "--json"]).stdout)
    assert [found[key] for key in ("task", "inputs", "target", "rows")] == [
        "classify",
        ["x"],
        "label",
        40,
    ]
    assert "-9999" in found["warnings"][0]
    printed = CliRunner().invoke(app, ["inspect", str(path), "--set", "data.missing=[]"]).stdout
    assert "seq    left out, as it counts the rows" in printed and "Warning" not in printed


def test_demo_keeps_every_pixel_and_draws_no_warning(tmp_path):
    prepared = prepare(load_job(DEMO_JOB), tmp_path / "data", print)
    assert (len(prepared.job.data.inputs), prepared.warnings) == (64, [])


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ("data.task=causal-lm data.inputs=['side'] data.target=x", "data.target"),
        ("data.max_tokens=9", "data.max_tokens"),
        ("data.metric=bleu", "data.metric"),
    ],
)
def test_inspect_refuses_a_key_that_the_task_would_ignore(rows_file, settings, key):
    assert key in fail("inspect", rows_file, *(f"--set={each}" for each in settings.split()))
