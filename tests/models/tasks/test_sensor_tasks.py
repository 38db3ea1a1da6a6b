import functools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, roc_auc_score

from edgefl_models import Predictor
from edgefl_models.errors import EdgeflError, Unavailable
from edgefl_models.modalities.windows import Cut, cut_windows
from edgefl_models.package import load_examples
from edgefl_models.serving.own_normal import OwnNormal
from edgefl_models.settings import DataSettings, TrainSettings
from edgefl_models.training.records import load_records
from edgefl_models.training.trainer import Trainer

COLUMNS = ("flow", "heat", "hum")
FAULT_FROM = 150
JOBS = {
    "anomaly": (DataSettings(task="anomaly", scaling="device"), "transformer", 8),
    "fleet": (DataSettings(task="anomaly", scaling="fleet"), "moe", 4),
    "forecast": (DataSettings(task="forecast", window=48, horizon=12), "moe", 8),
}


def readings(count, seed, level=0.0, gain=1.0):
    noise = np.random.default_rng(seed).normal(0, 0.2, (count, 3))
    angles = np.arange(count)[:, None] * 2 * np.pi / 12 + [0, 1, 2]
    return (np.sin(angles) * [1, 1, 0] + noise) * gain + level


def as_rows(values, **others):
    return [dict(zip(COLUMNS, row, strict=True)) | others for row in values.tolist()]


def with_fault(values, gain=1.0):
    values[FAULT_FROM:, 1] += 1.5 * gain
    return [row | {"anomaly": int(n >= FAULT_FROM)} for n, row in enumerate(as_rows(values))]


@pytest.fixture(scope="module")
def train(make_package, make_bundle):
    def trained(file, data, name="transformer", bits=8, steps=150):
        settings = TrainSettings(bits=bits, batch=32, steps=steps, lr=0.005)
        package = make_package(file, data, train=settings, name=name, width=16)
        trainer, examples = Trainer(package), load_examples(package, file, growing=True)
        weights = trainer.train(package.initial_weights(0), examples, seed=0, progress=0).weights
        return package, trainer, weights, make_bundle(package, weights)

    return trained


@pytest.fixture(scope="module")
def model(tmp_path_factory, write_csv, train):
    file = write_csv(tmp_path_factory.mktemp("sensor") / "train.csv", as_rows(readings(1200, 0)))
    return functools.cache(lambda name: (*train(file, *JOBS[name]), file))


@given(st.lists(st.integers(1, 9), max_size=5), st.integers(2, 5), st.integers(1, 6), st.booleans())
def test_file_and_stream_agree_on_where_windows_end(runs, size, stride, partial):
    cut, counts = Cut(size, stride, partial), [n + 1 for run in runs for n in range(run)]
    windows = cut_windows(cut, np.ones(len(counts), bool), np.cumsum(runs)[:-1].tolist())
    ends = [place for place, count in enumerate(counts) if cut.ends_at(count)]
    assert (windows.starts + size - 1).tolist() == ends


@pytest.mark.parametrize(("target_row", "lag"), [(None, 0), ("middle", 9)])
def test_window_answers_for_the_row_that_the_job_names(tmp_path, write_csv, train, target_row, lag):
    rows = [{"run": run, "wear": n, "left": 59 - n} for run in range(9) for n in range(60)]
    data = DataSettings(
        task="regress",
        inputs=("wear",),
        target="left",
        window=20,
        group="run",
        target_row=target_row,
    )
    package, *_, bundle = train(write_csv(tmp_path / "runs.csv", rows), data)
    answers = Predictor(bundle, stride=8).predict(rows[:60])
    assert [answer["row"] for answer in answers] == [19, 27, 35, 43, 51, 59]
    errors = [answer["prediction"] - rows[answer["row"] - lag]["left"] for answer in answers]
    assert np.abs(errors).mean() < 3
    assert ("last-row" in package.spec.features) == (lag == 0)


@pytest.mark.parametrize(("target", "tuning"), [("left", "remaining-life"), ("load", "trends")])
def test_only_a_life_that_runs_down_is_learned_with_offsets(
    tmp_path, write_csv, train, target, tuning
):
    sensors = {f"s{n}": column for n, column in enumerate(np.hstack([readings(90, 0)] * 3).T)}
    rows = [
        {"run": n // 30, "left": 30 - n % 30, "load": n % 3} | {k: v[n] for k, v in sensors.items()}
        for n in range(90)
    ]
    data = DataSettings(task="regress", inputs=(*sensors,), target=target, window=8, group="run")
    package, *_ = train(write_csv(tmp_path / "runs.csv", rows), data, steps=1)
    assert package.spec.features["tuning"] == tuning


def test_last_row_job_can_start_from_a_middle_row_bundle(tmp_path, write_csv, train, make_package):
    file = write_csv(tmp_path / "log.csv", as_rows(readings(100, 0)))
    data = {"task": "regress", "target": "hum", "window": 20}
    earlier, *_, bundle = train(file, DataSettings(**data, target_row="middle"), steps=1)
    later = make_package(file, DataSettings(**data), start_from=bundle, width=16)
    assert later.shapes == earlier.shapes and "last-row" in later.spec.features


def test_device_far_from_the_fleet_alarms_only_on_its_fault_and_names_the_column(model):
    normal = as_rows(readings(600, 1, level=500, gain=30))
    predictor = Predictor(model("anomaly")[3], normal=normal)
    answers = predictor.predict(with_fault(readings(250, 2, level=500, gain=30), 30))
    assert [answer["row"] for answer in answers] == list(range(250))
    assert not any(answer["prediction"] for answer in answers[:FAULT_FROM])
    for answer in answers[FAULT_FROM + 12 :]:
        assert answer["prediction"] is True and answer["anomaly_score"] > 1
        assert answer["columns"][0] == "heat"


def test_sensor_that_drops_readings_still_shows_its_fault_and_no_other(model):
    predictor, values = Predictor(model("anomaly")[3], normal=model("anomaly")[4]), readings(400, 2)
    values[np.random.default_rng(0).random(values.shape) < 0.2] = np.nan
    answers = predictor.predict(with_fault(values))
    alarms = [each["prediction"] is True for each in answers]
    assert np.mean(alarms[:FAULT_FROM]) < 0.02 and np.mean(alarms[FAULT_FROM + 32 :]) > 0.95
    assert all("empty" in each["warnings"][0] for each in answers[12:])


def test_rows_in_python_are_read_as_their_file_is(model, tmp_path, write_csv):
    marked, rows = with_fault(readings(250, 1)), as_rows(readings(40, 2))
    given, filed = (
        Predictor(model("anomaly")[3], normal=each).predict(rows)
        for each in (marked, write_csv(tmp_path / "marked.csv", marked))
    )
    assert given == filed


def test_bundle_with_the_fleets_scaling_needs_no_normal_rows(model):
    bundle, file = model("fleet")[3:]
    alarms = [
        each["prediction"] for each in Predictor(bundle).predict(with_fault(readings(250, 2)))
    ]
    assert np.mean(alarms[:FAULT_FROM]) < 0.02 and np.mean(alarms[FAULT_FROM + 12 :]) > 0.95
    with pytest.raises(EdgeflError, match="would ignore the normal rows"):
        Predictor(bundle, normal=file)


def test_device_scaling_answers_nothing_without_enough_normal_rows(model):
    bundle, rows = model("anomaly")[3], as_rows(readings(50, 1))
    with pytest.raises(EdgeflError, match="--normal"):
        Predictor(bundle).predict(rows)
    with pytest.raises(EdgeflError, match="needs 95 normal rows"):
        Predictor(bundle, normal=rows)


def test_scores_are_those_of_the_answers_row_by_row(model, tmp_path, write_csv):
    *_, bundle, normal = model("anomaly")
    rows, predictor = with_fault(readings(250, 2), 0.3), Predictor(bundle, normal=normal)
    score = predictor.score_file(write_csv(tmp_path / "test.csv", rows))
    truth, answers = [row["anomaly"] for row in rows], predictor.predict(rows)
    assert score.metric == "auc" and score.baseline == 0.5
    assert score.value == pytest.approx(roc_auc_score(truth, [a["anomaly_score"] for a in answers]))
    assert score.others["f1"] == pytest.approx(f1_score(truth, [a["prediction"] for a in answers]))


def test_gate_tells_a_trained_model_from_an_untrained_one_without_labels(model, make_bundle):
    from edgefl.rounds.gate import objection

    package, _, _, bundle, file = model("anomaly")
    untrained = make_bundle(package, package.initial_weights(0))
    good, bad = (Predictor(each).score_file(file, most=500) for each in (bundle, untrained))
    assert good.metric == "loss"
    assert objection(bad, (good,), 0.02) and not objection(good, (bad,), 0.02)


@pytest.mark.parametrize("name", JOBS)
def test_stream_gets_the_answers_of_a_file_from_the_rows_so_far(model, name):
    *_, bundle, file = model(name)
    predictor = Predictor(bundle, normal=file if name == "anomaly" else None)
    values = readings(70, 3).astype(np.float32)
    values[55, 0], values[60], values[65, 1] = np.nan, np.nan, 1e30
    due = [count for count in range(1, 71) if predictor.is_due(count)]
    windows = [values[:count][-predictor.context :] for count in due]
    live = predictor.answer_windows(windows, [""] * len(due))
    whole = predictor.predict(as_rows(values))
    assert whole == [answer | {"row": count - 1} for answer, count in zip(live, due, strict=True)]
    assert json.loads(json.dumps(whole, allow_nan=False)) == whole
    assert any("warnings" in answer for answer in whole)


@pytest.mark.parametrize("name", JOBS)
def test_bundle_scores_as_torch_does_and_made_up_examples_train(model, name):
    package, trainer, weights, bundle, file = model(name)
    ours = trainer.evaluate(weights, load_examples(package, file), limit=200)
    assert Predictor(bundle).score_file(file, most=200).value == pytest.approx(ours.value, rel=1e-3)
    examples = package.task.made_up_examples()
    assert trainer.train(weights, examples, seed=0, progress=0, steps=1).loss > 0
    assert trainer.network.loss(trainer.network.largest_row()).isfinite()


@pytest.mark.parametrize("name", ["fleet", "forecast"])
def test_private_records_share_no_row(model, name):
    package, *_, file = model(name)
    (batch,) = load_records(package, file).batches(999)
    cells = np.concatenate([each.ravel() for each in batch.values() if each.ndim == 3])
    cells = cells[np.isfinite(cells)]
    assert len(cells) > 3000 and len(np.unique(cells)) > 0.999 * len(cells)


def test_forecast_is_in_the_datas_units_and_its_interval_holds_four_in_five(model):
    values = readings(600, 4, level=1e4, gain=50)
    answers = Predictor(model("forecast")[3], stride=5).predict(as_rows(values[:-12]))
    true = np.array([values[answer["row"] + 1 :][:12].T for answer in answers])
    lower, middle, upper = (
        np.array([[answer[key][name] for name in COLUMNS] for answer in answers])
        for key in ("lower", "prediction", "upper")
    )
    assert np.sqrt(np.mean((middle - true) ** 2)) < 1.3 * 0.2 * 50
    assert 0.72 < np.mean((lower <= true) & (true <= upper)) < 0.88


def test_each_series_of_a_device_has_its_own_normal(tmp_path, write_csv, train):
    def pumps(count, seed):
        pairs = (as_rows(readings(count, seed + n, level=100 * n), pump=f"p{n}") for n in (0, 1))
        return [row for pair in zip(*pairs, strict=True) for row in pair]

    file = write_csv(tmp_path / "pumps.csv", pumps(500, 0))
    *_, bundle = train(file, DataSettings(task="anomaly", group="pump"), steps=30)
    rows = pumps(100, 5)
    for row in rows[161::2]:
        row["hum"] += 3
    alarms = [answer["prediction"] for answer in Predictor(bundle, normal=file).predict(rows)]
    assert not any(alarms[:161] + alarms[::2]) and all(alarms[171::2])
    assert "fleet's threshold" in Predictor(bundle).predict(rows)[0]["warnings"][0]


def test_device_keeps_its_normal_and_rewrites_it_only_as_its_data_grows(model, tmp_path, write_csv):
    package, *_, bundle, _ = model("anomaly")
    own, rows = OwnNormal(tmp_path), as_rows(readings(40, 2, level=9))
    predictor, data = Predictor(bundle, normal=own), tmp_path / "data.csv"

    def stored_after(count):
        own.refresh(package.task, write_csv(data, as_rows(readings(count, 1, level=9))), [data])
        return [file.read_bytes() for file in tmp_path.glob("normal/*")]

    assert not stored_after(50)
    with pytest.raises(Unavailable, match="too few yet"):
        predictor.predict(rows)
    first = stored_after(400)
    assert predictor.predict(rows) == Predictor(bundle, normal=data).predict(rows)
    assert stored_after(420) == first != stored_after(500)


def test_rows_marked_as_faults_are_neither_learned_nor_an_input(tmp_path, write_csv, make_package):
    file = write_csv(tmp_path / "marked.csv", with_fault(readings(250, 0)))
    package = make_package(file, DataSettings(task="anomaly"))
    examples = load_examples(package, file, growing=True)
    assert package.spec.inputs == COLUMNS
    assert (len(examples), examples.skipped) == (FAULT_FROM, {"marked as a fault": 100})


def test_threshold_of_a_rare_label_is_learned_for_the_metric(tmp_path, write_csv, train):
    def rows(seed):
        random = np.random.default_rng(seed)
        faults = random.random(6000) < 0.04
        values = random.normal(size=(6000, 3)) + 2 * faults[:, None] * [1, 0, 0]
        return [
            row | {"label": "ab"[int(f)]} for row, f in zip(as_rows(values), faults, strict=True)
        ]

    file, test = write_csv(tmp_path / "train.csv", rows(0)), write_csv(tmp_path / "t.csv", rows(1))
    package, trainer, weights, _ = train(file, DataSettings(metric="macro_f1"), steps=200)
    examples, unmoved = load_examples(package, test), {"head.offsets": np.zeros(2, np.float32)}
    fitted, plain = (
        trainer.evaluate(each, examples).value for each in (weights, weights | unmoved)
    )
    assert "decision-threshold" in package.spec.features
    assert fitted > max(plain, 0.70)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"task": "anomaly", "horizon": 4}, "ignore data.horizon"),
        ({"task": "anomaly", "window": 4}, "8 or more"),
        ({"task": "forecast", "target_row": "middle"}, "ignore data.target_row"),
        ({"task": "forecast", "target": "hum"}, "name that column in data.inputs"),
        ({"task": "regress", "target": "hum", "target_row": "last"}, "ignore data.target_row"),
    ],
)
def test_key_that_the_task_cannot_use_is_refused(model, make_package, data, message):
    with pytest.raises(EdgeflError, match=message):
        make_package(model("anomaly")[4], DataSettings(**data))
