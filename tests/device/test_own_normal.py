"""A device's own scaling and threshold, from its rows to its answers."""

import pytest

from deployment import Deployment, finish
from edgefl import Device
from edgefl.harness.brokers import Broker, preferred_kind
from edgefl_device.serving.switching import Switch
from edgefl_models import Predictor
from edgefl_models.serving.own_normal import OwnNormal
from sensors import make_bundles, readings, save

JOB = """
rounds = 1
data = {task = "anomaly", inputs = ["flow", "amps"], window = 8, scaling = "device"}
model = {width = 8, layers = 1, heads = 1}
train = {steps = 2}
"""


def at_level(rows, level):
    return [row | {"flow": round(row["flow"] + level, 2)} for row in rows]


def test_server_takes_up_the_normal_of_other_data_of_the_same_size(tmp_path):
    (bundle,) = make_bundles(tmp_path, task="anomaly", scaling="device")
    switch, task, rows = Switch(1), Predictor(bundle).task, readings(20, 1)
    for level in (0, 40):
        data = save(tmp_path / f"pump-{level}.csv", at_level(readings(200), level))
        OwnNormal(tmp_path).refresh(task, data, [data])
        switch.follow({"bundle": str(bundle), "release": 1, "damaged": False}, 0)
        assert switch.loaded.predictor.predict(rows) == Predictor(bundle, normal=data).predict(rows)


@pytest.mark.slow
def test_device_that_gets_its_rows_after_the_job_is_done_fits_its_threshold(tmp_path):
    with Broker(preferred_kind()) as broker, Deployment(tmp_path, broker.url) as fleet:
        fleet.sample = save(tmp_path / "sample.csv", readings(200))
        fleet.init("round.quorum=1", job=JOB)
        fleet.start_gateway()
        fleet.enrol("a")
        run = "device", "run", fleet.device("a"), "--until-done", "--data"
        finish(fleet.start("first", *run, fleet.sample))
        moved = save(tmp_path / "moved.csv", at_level(readings(200), 40))
        finish(fleet.start("second", *run, moved))
    answers = Device(fleet.device("a")).predict(moved)
    assert sum(answer["prediction"] for answer in answers) < 5
