import numpy as np
import pytest

from deployment import TINY_JOB, UNMASKED, wait_for, write_rows
from edgefl.job.file import load_job
from edgefl.simulation.byzantine import noise_update, scaled_update
from edgefl.simulation.fleet import Fleet
from edgefl.simulation.preparation import prepare
from edgefl_gateway.status import status_of
from edgefl_models.data import read_table
from edgefl_models.errors import EdgeflError


def prepared(folder, *changes, notes=None):
    folder.mkdir(exist_ok=True)
    (folder / "job.toml").write_text(TINY_JOB)
    rows = write_rows(folder / "rows.csv", 150, seed=0)
    job = load_job(folder / "job.toml", [f"data.train={rows}", *changes])
    return prepare(job, folder / "data", ([] if notes is None else notes).append)


def test_scaled_and_noisy_updates_are_ten_times_as_long():
    first, trained = {"w": np.ones(2500, np.float32)}, {"w": np.full(2500, 1.5, np.float32)}
    scaled, noise = (fault(first, trained, 7)["w"] - 1 for fault in (scaled_update, noise_update))
    assert (scaled == -5).all()
    assert (noise.mean(), noise.std()) == pytest.approx((0, 5), abs=0.3)


def test_flipped_device_has_only_wrong_labels_and_the_report_names_it(tmp_path):
    notes = []
    runs = prepared(tmp_path / "a"), prepared(tmp_path / "b", "simulate.bad.flipped=1", notes=notes)
    good, bad = (
        [np.array(read_table(share.path, text=["side"]).text["side"]) for share in run.shares]
        for run in runs
    )
    assert [(a == b).mean() for a, b in zip(good, bad, strict=True)] == [1, 1, 1, 0]
    assert "Byzantine devices: device-4 (flipped)." in notes


def test_flipped_numbers_are_mirrored(tmp_path):
    task = "data.task=regress", "data.inputs=x", "data.target=y"
    runs = (
        prepared(tmp_path / "a", *task),
        prepared(tmp_path / "b", *task, "simulate.bad.flipped=1"),
    )
    good, bad = (read_table(run.shares[-1].path, numbers=["y"]).numbers["y"] for run in runs)
    assert np.ptp(good + bad) < 1e-4 < np.ptp(good)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (["simulate.bad.noise=3", "simulate.bad.scaled=2"], "only 4"),
        (["simulate.bad.noise=1", "method=central"], "simulate.bad"),
        (["simulate.bad.flipped=1", "data.task=seq2seq", "data.inputs=x"], "has none"),
    ],
)
def test_byzantine_devices_that_cannot_be_simulated_are_refused(tmp_path, changes, cause):
    with pytest.raises(EdgeflError, match=cause):
        prepared(tmp_path, *changes)


@pytest.mark.slow
def test_running_gateway_flags_the_byzantine_devices_and_no_other(tmp_path, broker):
    bad = "simulate.bad.scaled=1", "simulate.bad.noise=1"
    run = prepared(tmp_path, "rounds=1", "simulate.devices=5", "simulate.workers=1", *bad, UNMASKED)
    data = {share.name: share.path for share in run.shares}
    with Fleet(tmp_path / "fleet", run.job, broker.url, data, sample=run.train) as fleet:

        def flagged():
            fleet.poll()
            return [d["name"] for d in status_of(fleet.gateway_folder)["devices"] if d["outlier"]]

        assert wait_for(flagged) == ["device-4", "device-5"]
