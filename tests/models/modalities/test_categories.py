"""Words that stand beside numbers are inputs too."""

import random

import numpy as np
import pytest

from edgefl_models import Predictor
from edgefl_models.bundle import write_bundle
from edgefl_models.data import profile_data
from edgefl_models.errors import EdgeflError
from edgefl_models.package import load_examples
from edgefl_models.package_building import build_package
from edgefl_models.settings import DataSettings, ModelSettings, TrainSettings
from edgefl_models.tasks.metrics import score_warnings
from edgefl_models.training.trainer import Trainer


def save(path, machines=("pump", "fan"), rows=300):
    """A pump is at fault when it is hot, and any other machine when it is cold."""
    draw, lines = random.Random(0), ["serial,machine,temp,label"]
    for row in range(rows):
        machine, hot = draw.choice(machines), draw.random() < 0.5
        label = "fault" if hot == (machine == "pump") else "ok"
        lines.append(f"x{row}y,{machine},{draw.gauss(40 + 20 * hot, 2):.1f},{label}")
    path.write_text("\n".join([*lines, ""]))
    return path


def build(folder, sample, **data):
    (folder := folder / "package").mkdir()
    model, train = ModelSettings(width=16, layers=1, heads=2), TrainSettings(steps=80, lr=0.01)
    return build_package(folder, DataSettings(**data), model, train, sample=sample, seed=0)


def trained(package, path):
    start, examples = package.initial_weights(0), load_examples(package, path)
    (bundle := path.parent / "bundle").mkdir()
    write_bundle(
        package, Trainer(package).train(start, examples, seed=0, progress=0).weights, bundle
    )
    return Predictor(bundle, threads=1)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    path = save(tmp_path_factory.mktemp("categories") / "data.csv")
    package = build(path.parent, path)
    return package, trained(package, path), path


def test_category_is_picked_and_learned_and_a_serial_number_is_not(job):
    package, predictor, path = job
    assert (package.spec.inputs, package.spec.data.categories) == (
        ("machine", "temp"),
        ("machine",),
    )
    assert package.spec.features == {"categories": True}
    assert predictor.score_file(path).value > 0.98


def test_unseen_category_is_trained_on_answered_and_counted(job, tmp_path):
    package, predictor, _ = job
    path = save(tmp_path / "new.csv", ["pump", "press"], 40)
    unseen = path.read_text().count("press")
    examples = load_examples(package, path, growing=True)
    assert (len(examples), examples.irregular) == (40, {"unseen category": unseen})
    assert f"In the scored data, unseen category: {unseen}." in score_warnings(
        predictor.score_file(path)
    )
    rows = [{"machine": name, "temp": 60} for name in ("pump", " PUMP", "press", None)]
    known, shouted, new, empty = predictor.predict(rows)
    assert known == shouted and "warnings" not in known
    assert new["prediction"] in ("ok", "fault")
    assert new["warnings"] == ['"machine" is of a category that the job never saw.']
    assert empty["warnings"] == ['"machine" is empty.']


def test_categories_are_learned_though_no_sample_lists_them(tmp_path):
    data = {"inputs": ("machine", "temp"), "categories": ("machine",), "labels": ("ok", "fault")}
    package = build(tmp_path, None, **data)
    assert package.spec.input_metadata["categories"] == {"machine": []}
    (path := tmp_path / "data.csv").write_text(
        "machine,temp,label\n" + "pump,1,fault\npump,-1,ok\nfan,1,ok\nfan,-1,fault\n" * 20
    )
    assert trained(package, path).score_file(path).value == 1


def test_window_holds_each_rows_category(tmp_path):
    (path := tmp_path / "data.csv").write_text(
        "mode,x,label\n"
        + "".join(f"{'on' if n % 3 else 'off'},{n},l{n // 12}\n" for n in range(24))
    )
    package = build(tmp_path, path, inputs=("mode", "x"), target="label", window=3)
    first = load_examples(package, path).take(np.array([0]), None)["values"][0]
    assert first.tolist() == [[0, 1, 0], [1, 0, 1], [2, 0, 1]]


def test_words_that_never_come_again_are_refused_unless_named(tmp_path):
    path, job = save(tmp_path / "data.csv"), {"inputs": ("serial", "temp")}
    with pytest.raises(EdgeflError, match=r'"serial" holds words that seldom.*data\.categories'):
        profile_data(path, DataSettings(**job))
    assert profile_data(path, DataSettings(**job, categories=("serial",))).rows == 300


def test_no_category_of_the_validation_file_enters_the_package(tmp_path):
    path = save(tmp_path / "data.csv", ["centrifuge", "compressor"])
    (folder := tmp_path / "package").mkdir()
    model = ModelSettings(width=8, layers=1, heads=1)
    package = build_package(
        folder, DataSettings(), model, TrainSettings(), sample=None, validation=path, seed=0
    )
    assert package.spec.data.categories == ("machine",)
    assert not any(b"centrifuge" in file.read_bytes() for file in folder.iterdir())
    assert load_examples(package, path).irregular == {}
