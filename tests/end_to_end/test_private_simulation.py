"""Under an epsilon, a simulation writes nothing of the training rows but the noised weights."""

import random

import pytest

import edgefl

SECRET = "ingeborg"
JOB = {
    "rounds": 1,
    "data": {"task": "classify", "inputs": ["text"], "target": "label"},
    "model": {"width": 8, "layers": 1, "heads": 2},
    "train": {"steps": 1, "batch": 4},
    "privacy": {"epsilon": 1.0},
    "simulate": {"devices": 3, "workers": 1},
}


def notes(path, name, extra=""):
    draw = random.Random(name)
    rows = (f"{name} has a cough {draw.randrange(999)},{'ab'[row % 2]}\n" for row in range(90))
    path.write_text("text,label\n" + "".join(rows) + extra)
    return path


def simulated(folder, **settings):
    train = notes(folder / "train.csv", SECRET, extra=f"a rare case,{SECRET}s disease\n" * 2)
    test, out = notes(folder / "test.csv", "somebody"), folder / "out"
    report = edgefl.simulate(JOB, train=train, test=test, out=out, settings=settings)
    return report, b"".join(file.read_bytes() for file in out.rglob("*") if file.is_file())


@pytest.mark.parametrize("method", ["central", pytest.param("federated", marks=pytest.mark.slow)])
def test_no_word_label_or_count_of_the_rows_is_in_the_bundle_or_the_report(tmp_path, method):
    report, written = simulated(tmp_path, method=method)
    assert SECRET.encode() not in written and b"somebody" not in written
    assert [(device["rows"], device["labels"]) for device in report.devices] == [(None, {})] * 3
    assert report.page.stat().st_mode & 0o077 == 0


def test_a_public_sample_gives_the_vocabulary(tmp_path):
    sample = notes(tmp_path / "public.csv", "everyman")
    _, written = simulated(tmp_path, **{"method": "central", "simulate.sample": str(sample)})
    assert b"everyman" in written and SECRET.encode() not in written
