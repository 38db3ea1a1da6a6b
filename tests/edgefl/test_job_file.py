from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgefl.job import Job
from edgefl.job.file import all_keys, job_text, load_job
from edgefl.job.tables import PrivacySettings
from edgefl_models.errors import EdgeflError


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        path = tmp_path / "job.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_job(path, overrides)

    return load


def test_every_key_has_a_default(load):
    assert load("") == Job(privacy=PrivacySettings(secure_sum=True))


def test_the_manual_names_every_key():
    manual = (Path(__file__).parents[2] / "docs/job-file.md").read_text()
    keys = (key for key in all_keys() if "." in key and not key.startswith("simulate.faults."))
    assert [key for key in keys if f"`{key}`" not in manual] == []


def test_set_takes_a_toml_value_or_a_bare_word_and_wins_over_the_file(load):
    job = load("rounds = 5", "rounds=7", "model.name=hf:org/model", 'data.inputs=["a", "b"]')
    assert (job.rounds, job.model.name, job.data.inputs) == (7, "hf:org/model", ("a", "b"))


def test_paths_are_relative_to_the_file_or_for_set_to_here(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    job = load('data.train = "a.csv"\nmodel.name = "own.py:make"', "data.test=b.csv")
    assert job.data.train == str(tmp_path / "a.csv")
    assert job.model.name == f"{tmp_path / 'own.py'}:make"
    assert job.data.test == str(tmp_path.parent / "b.csv")


def test_a_file_saved_on_windows_gives_the_same_job(load):
    assert load("\ufeffrounds = 4\r\n[train]\r\nlr = 1e-2\r\n") == load("rounds=4\ntrain.lr=0.01")


def test_a_written_job_loads_as_itself(load):
    job = load("data.labels = [0, 1]\nround.quorum = 2\nsimulate.faults.lost = 0.1")
    assert job.data.labels == ("0", "1")
    assert load(job_text(job)) == job


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[train]\nstep = 3", "unknown key train.step. Did you mean train.steps?"),
        ("[modle]\nwidth = 3", "Did you mean model?"),
        ("lr = 0.1", "Did you mean train.lr?"),
        ("[train]\nrounds = 3", "Did you mean rounds?"),
        ("Rounds = 3", "Did you mean rounds?"),
        ("rounds = 0", "rounds cannot be 0"),
        ("rounds = 'ten'", "rounds cannot be 'ten'"),
        ("train.lr = nan", "train.lr cannot be nan"),
        ("train.bits = 16", "Choose from: 4, 8, 32"),
        ("model = 'moe'", "model is a table"),
        ("rounds = 3\n[train\n", "line 2"),
        ("round = {sample = 2, quorum = 3}", "chooses only 2"),
        ("rounds = " + "[" * 5000, "not valid TOML"),
        (b"# \xe9t\xe9", "not UTF-8"),
        ("#" * 2**21, "at most 1 MiB"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_job_names_its_file_and_cause(load, content, message):
    with pytest.raises(EdgeflError, match=r"job\.toml") as error:
        load(content)
    assert message in str(error.value)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from(sorted(all_keys())), st.text() | st.integers().map(str) | st.floats().map(str)
)
def test_any_setting_gives_a_job_or_a_clear_error(key, value):
    try:
        assert isinstance(load_job(None, [f"{key}={value}"]), Job)
    except EdgeflError as error:
        assert key in str(error) or f"[{key.partition('.')[0]}] would be ignored" in str(error)
