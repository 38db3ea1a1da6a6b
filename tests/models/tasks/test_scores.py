import json
import shutil

import numpy as np
import pytest
from sklearn import metrics

import edgefl
from edgefl_models import Predictor
from edgefl_models.errors import EdgeflError
from edgefl_models.package import load_examples
from edgefl_models.serving.sessions import Sessions
from edgefl_models.settings import DataSettings
from edgefl_models.spec import SPEC_FILE
from edgefl_models.training.trainer import Trainer


def faults(count, share, seed=0):
    random = np.random.default_rng(seed)
    rows = []
    for is_fault in np.arange(count) % round(1 / share) == 0:
        a, b, c = random.normal(size=3).tolist()
        rows.append({"a": a + 2 * is_fault, "b": b, "c": c, "label": "fault" if is_fault else "ok"})
    return rows


@pytest.fixture
def rare(tmp_path, write_csv):
    return write_csv(tmp_path / "rare.csv", faults(1000, 0.02))


def test_rare_label_is_found(rare, make_package):
    package = make_package(rare)
    trainer, examples = Trainer(package), load_examples(package, rare)
    first = package.initial_weights(0)
    trained = trainer.train(first, examples, seed=0, progress=0.8, steps=60)
    score = trainer.evaluate(trained.weights, examples)
    assert (score.metric, score.baseline) == ("balanced_accuracy", 0.5)
    assert score.recalls["fault"] >= 0.4 and score.value > 0.65


def test_only_a_job_that_balances_its_labels_needs_a_newer_device(rare, toy, make_package):
    assert "balanced-classes" in make_package(rare).spec.features
    assert not make_package(rare, DataSettings(metric="accuracy")).spec.features
    assert not toy("pairs").package.spec.features and not toy("regress").package.spec.features


def test_windows_are_drawn_by_their_own_labels(tmp_path, write_csv, make_package):
    rows = [row for row in faults(200, 0.05) for _ in range(40)]
    path = write_csv(tmp_path / "windows.csv", rows)
    package = make_package(path, DataSettings(inputs=("a", "b"), target="label", window=4))
    local = Trainer(package).begin_round(
        package.initial_weights(0), load_examples(package, path), 0
    )
    drawn = np.concatenate([next(local.batches)["target"] for _ in range(50)])
    assert drawn.mean() == pytest.approx(0.5, abs=0.1)


def test_scores_are_those_of_the_served_answers(toy):
    pairs = toy("pairs")
    labels = [row["label"] for row in pairs.test_rows]
    true = labels[:25] + ["neither"] * 15
    rows = [row | {"label": label} for row, label in zip(pairs.test_rows, true, strict=True)]
    given = [answer["prediction"] for answer in pairs.predictor.predict(rows)]
    result = edgefl.evaluate(pairs.bundle, rows)
    assert result.score == pytest.approx(metrics.accuracy_score(true, given)) and result.score < 1
    assert result.other_scores["macro_f1"] == pytest.approx(
        metrics.f1_score(true, given, average="macro")
    )
    assert [*result.recall.values()] == pytest.approx(
        metrics.recall_score(true, given, average=None)
    )
    assert result.baseline_score == true.count("neither") / 40
    assert result.stderr == pytest.approx((result.score * (1 - result.score) / 40) ** 0.5, rel=0.2)


def test_file_is_scored_one_example_at_a_time(toy, monkeypatch):
    rows, run, sizes = toy("rows"), Sessions.run, []

    def counting(self, graph, inputs):
        sizes.append(len(inputs["values"]))
        return run(self, graph, inputs)

    monkeypatch.setattr(Sessions, "run", counting)
    rows.predictor.score_file(rows.test_file)
    assert sizes == [1] * 40


def test_subset_of_alternating_labels_has_both(toy, tmp_path, write_csv):
    rows = toy("rows")
    same = [{"a": 1002, "b": 0.02, "c": 0, "label": label} for label in ("007", "NA")] * 1000
    path = write_csv(tmp_path / "alternating.csv", same)
    served = rows.predictor.score_file(path, most=1000)
    ours = rows.trainer.evaluate(rows.weights, load_examples(rows.package, path), limit=1000)
    assert served.examples == 1000 and served.value == ours.value == pytest.approx(0.5, abs=0.05)


def test_offset_makes_a_regression_worse(toy):
    load = toy("regress")
    clean = edgefl.evaluate(load.bundle, load.test_rows)
    shifted = edgefl.evaluate(
        load.bundle, [r | {"watts": r["watts"] + 100} for r in load.test_rows]
    )
    assert (clean.metric, clean.warnings) == ("rmse", []) and clean.score < 14
    assert clean.baseline_score == pytest.approx(np.std([row["watts"] for row in load.test_rows]))
    assert shifted.score == pytest.approx(100, abs=10) and "no better than" in shifted.warnings[0]


def test_rows_that_are_left_out_or_far_out_draw_warnings(toy):
    rows = toy("rows").test_rows
    odd = [rows[0] | {"label": "other"}, rows[0] | {"c": 500}] * 3
    far_out, left_out = edgefl.evaluate(toy("rows").bundle, rows + odd).warnings
    assert far_out.startswith("3 of the 43 scored examples lie far outside")
    assert left_out == "Left out of the score, unknown label: 3."


def test_stored_bundle_keeps_its_metric_and_its_answers(toy, tmp_path):
    bundle = shutil.copytree(toy("regress").bundle, tmp_path / "model")
    spec = json.loads((bundle / SPEC_FILE).read_text())
    del spec["data"]["metric"], spec["input_metadata"]
    (bundle / SPEC_FILE).write_text(json.dumps(spec))
    score = Predictor(bundle).score_file(toy("regress").test_file)
    assert (score.metric, score.higher_is_better) == ("pearson", True) and "rmse" in score.others
    (answer,) = Predictor(bundle).predict([dict.fromkeys("abc")])
    assert answer == {"prediction": pytest.approx(500, abs=25)}


def test_job_chooses_among_its_tasks_metrics(toy, make_package):
    text = toy("causal-lm")
    package = make_package(text.train_file, DataSettings(task="causal-lm", metric="perplexity"))
    examples = load_examples(package, text.test_file)
    score = Trainer(package).evaluate(package.initial_weights(0), examples, limit=2)
    assert (score.metric, score.higher_is_better) == ("perplexity", False)
    assert score.value == pytest.approx(np.exp(score.others["loss"]))
    with pytest.raises(EdgeflError, match=r'data\.metric is "rmse".* Choose from accuracy, '):
        make_package(toy("rows").train_file, DataSettings(metric="rmse"))
