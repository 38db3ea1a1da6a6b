import json

import numpy as np
import pytest

import edgefl
from edgefl.job.file import load_job
from edgefl.simulation.preparation import prepare
from edgefl_models.errors import EdgeflError

PUMPS = {"Pump <A>": 0.0, "pump-b": 50.0, "pump-c": -900.0}
SMALL = {"rounds": 2, "model.width": 16, "model.layers": 1, "train.steps": 8}


def write_pump(path, level, seed, rows=300, fault_from=None):
    values = np.random.default_rng(seed).normal(level, 1, (rows, 2))
    values[:, 0] += 3 * np.sin(np.arange(rows) / 2)
    marks = np.arange(rows) >= (fault_from or rows)
    values[marks, 1] += 8
    lines = [f"{n},{a:.3f},{b:.3f}" for n, (a, b) in enumerate(values)]
    if fault_from:
        lines = [f"{line},{int(mark)}" for line, mark in zip(lines, marks, strict=True)]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(["time,flow,heat" + ",fault" * bool(fault_from), *lines, ""]))


@pytest.fixture
def job(tmp_path):
    for seed, (name, level) in enumerate(PUMPS.items()):
        write_pump(tmp_path / "train" / f"{name}.csv", level, seed)
        write_pump(tmp_path / "test" / f"{name}.csv", level, 9 + seed, 150, fault_from=100)
    data = {"task": "anomaly", "target": "fault", "time": "time", "scaling": "device"}
    data |= {part: str(tmp_path / part) for part in ("train", "test")}
    return {"data": data, "simulate": {"partition": "file"}}


@pytest.mark.parametrize("method", ["local", "central"])
def test_each_file_is_a_device_that_is_scored_on_its_own_rows(job, tmp_path, method):
    report = edgefl.simulate(job, settings=SMALL | {"method": method}, out=tmp_path / "out")
    assert [device["name"] for device in report.devices] == ["pump-a", "pump-b", "pump-c"]
    assert (report.metric, report.curve_metric) == ("auc", "loss")
    assert min(device["score"] for device in report.devices) > 0.97
    assert report.other_scores["false_alarm_rate"] < 0.05 < 0.9 < report.other_scores["f1"]
    assert all(each in report.page.read_text() for each in ("score: pump-b", "False alarms"))
    test, normal = (tmp_path / part / "Pump <A>.csv" for part in ("test", "train"))
    served = edgefl.evaluate(report.bundle, test, normal=normal)
    assert served.score == pytest.approx(report.device_scores[0], abs=1e-3)


def test_misspelt_target_draws_a_warning(job, tmp_path):
    settings = SMALL | {"method": "central", "data.target": "falt", "data.metric": "f1"}
    report = edgefl.simulate(job, settings=settings, out=tmp_path / "out")
    assert report.metric == "loss" and 'normal rows in "falt"' in report.warnings[-1]


def test_forecast_is_scored_on_the_end_of_each_file_and_drawn(job, tmp_path):
    job["data"] = {"task": "forecast", "train": job["data"]["train"], "window": 24, "horizon": 6}
    prepared = prepare(load_job(job), tmp_path / "data", print)
    for share in prepared.shares:
        times = [
            np.loadtxt(file, delimiter=",", skiprows=1)[:, 0].tolist()
            for file in (share.path, prepared.own_tests[share.name])
        ]
        assert times[0] + times[1] == [*range(300)] and 40 < len(times[1]) < 80
    settings = SMALL | {"method": "central", "rounds": 6, "train.lr": 0.005}
    report = edgefl.simulate(job, settings=settings, out=tmp_path / "out")
    assert report.metric == "mse" and report.score < report.baseline_score / 2
    assert "Forecast: pump-c heat" in report.page.read_text()


def test_one_series_is_shared_out_in_unbroken_parts(job, tmp_path):
    job = {"data": {"task": "anomaly", "train": f"{job['data']['train']}/pump-b.csv"}}
    for share in prepare(load_job(job), tmp_path / "data", print).shares:
        assert set(np.diff(np.loadtxt(share.path, delimiter=",", skiprows=1)[:, 0])) == {1}


def test_report_draws_predicted_against_true_numbers(job, tmp_path):
    data = {"task": "regress", "target": "heat", "train": job["data"]["train"]}
    report = edgefl.simulate({"data": data}, settings=SMALL | {"method": "central"}, out=tmp_path)
    (plot,) = report.plots
    true, predicted = np.array(plot["pairs"]).T
    assert np.sqrt(np.mean((true - predicted) ** 2)) == pytest.approx(report.score, rel=1e-2)
    assert "Predicted against true: heat" in report.page.read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"simulate.devices": 2}, "has 3 files"),
        ({"data.train": "train/pump-b.csv"}, "each file in a folder"),
        ({"privacy.epsilon": 4.0}, "one record moves all the others"),
        ({"method": "split"}, "cannot do anomaly"),
    ],
)
def test_job_that_cannot_hold_is_refused(job, tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(EdgeflError, match=message):
        prepare(load_job(job, settings), tmp_path / "data", print)


@pytest.mark.slow
def test_devices_of_a_fleet_serve_by_their_own_thresholds(job, tmp_path):
    from edgefl.harness.brokers import Broker

    prepared = prepare(load_job(job, SMALL), tmp_path / "data", print)
    with Broker("embedded") as broker, prepared.fleet(tmp_path / "f", broker.url, {}) as fleet:
        fleet.wait(timeout_s=150)
    assert {record.get("metric") for record in fleet.records.values()} - {None} == {"loss"}
    for name, test in prepared.own_tests.items():
        answers = edgefl.Device(fleet.device_folder(name)).predict(test)
        alarms = [answer["prediction"] for answer in json.loads(json.dumps(answers))]
        assert np.mean(alarms[:100]) < 0.05 and all(alarms[105:])
        assert answers[-1]["columns"][0] == "heat"
