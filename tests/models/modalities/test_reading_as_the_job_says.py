"""What the profile finds in a sample reaches every later reader of the package."""

import numpy as np
import pytest

from edgefl_models.data import read_table
from edgefl_models.errors import EdgeflError
from edgefl_models.package import load_examples
from edgefl_models.package_building import build_package
from edgefl_models.settings import DataSettings, ModelSettings, TrainSettings

SERIES = {"inputs": ("x",), "target": "label", "window": 4}


def save(path, header, rows):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows), ""]))
    return path


def build(folder, sample, **data):
    (folder := folder / "package").mkdir()
    model = ModelSettings(width=8, layers=1, heads=1)
    return build_package(
        folder, DataSettings(**data), model, TrainSettings(), sample=sample, seed=0
    )


def asked(package, rows, header="time,x"):
    """The windows that a file without targets is answered by."""
    path = save(package.folder.parent / "new.csv", header, rows)
    table = read_table(path, **package.task.input_columns()._asdict())
    return next(package.task.questions(table).batches(99))["values"][..., 0]


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    folder = tmp_path_factory.mktemp("series")
    rows = [(n, n % 5, f"l{n // 20}") for n in range(40)]
    return build(folder, save(folder / "clean.csv", "time,x,label", rows), **SERIES)


def test_clean_series_needs_no_feature_for_its_order(series):
    assert series.spec.features == {"last-row": True}


@pytest.mark.parametrize(
    ("times", "windows"),
    [
        ([0, 1, 2, 3, 4, 900, 901, 902, 903], [[0, 1, 2, 3], [5, 6, 7, 8]]),
        ([7, 6, 5, 4, 3, 2, 1, 0], [[3, 2, 1, 0], [7, 6, 5, 4]]),
        ([2, 0, 3, 1], [[1, 3, 0, 2]]),
        ([0, 1, 2, 3, 4, 0, 1, 2, 3], [[0, 1, 2, 3], [5, 6, 7, 8]]),
    ],
    ids=["gap", "newest-first", "shuffled", "clock-restarts"],
)
def test_windows_follow_the_times(series, times, windows):
    assert asked(series, zip(times, range(99), strict=False)).tolist() == windows


def test_recording_shorter_than_a_window_keeps_its_place_among_the_answers(series):
    times = [0, 1, 2, 3, 500, 501, 900, 901, 902, 903]
    first, short, last = asked(series, zip(times, range(99), strict=False))
    assert (first.tolist(), last.tolist()) == ([0, 1, 2, 3], [6, 7, 8, 9])
    assert np.isnan(short).all()


@pytest.mark.parametrize("clock", ["time", "other"])
def test_devices_that_take_turns_get_windows_of_their_own(tmp_path, clock):
    rows = [(n // 2, "ab"[n % 2], n, f"l{n % 2}") for n in range(40)]
    package = build(tmp_path, save(tmp_path / "a.csv", f"{clock},device,x,label", rows), **SERIES)
    assert "time-order" in package.spec.features
    windows = asked(package, [row[:3] for row in rows[:8]], f"{clock},device,x")
    assert windows.tolist() == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_named_time_gives_every_reader_the_samples_step_and_counts_what_is_irregular(tmp_path):
    rows = [(10 * n, n % 5, f"l{n // 20}") for n in range(40)]
    package = build(tmp_path, save(tmp_path / "a.csv", "time,x,label", rows), **SERIES, time="time")
    times = [0, 10, 10, 30, 20, 80, 90, 100, 110]
    assert asked(package, zip(times, range(99), strict=False)).tolist() == [
        [0, 1, 4, 3],
        [5, 6, 7, 8],
    ]
    path = save(tmp_path / "own.csv", "time,x,label", [(time, 1, "l0") for time in times])
    counts = {"gap in time": 1, "repeated time": 1, "time out of order": 1}
    assert load_examples(package, path, growing=True).irregular == counts


def test_missing_code_and_wild_target_are_left_out_of_scaling_and_training(tmp_path):
    rows = [(n % 7, n % 11 + 0.5) for n in range(300)] + [(3, 1e21), (-9999, 2.5)]
    package = build(tmp_path, path := save(tmp_path / "a.csv", "x,score", rows))
    assert package.spec.features == {"missing-values": True}
    assert package.spec.input_scaling.spread[0] < 3 and package.spec.target_scaling.spread[0] < 4
    examples = load_examples(package, path, growing=True)
    assert len(examples) == 300
    assert examples.skipped == {"empty cell": 1, "number far from all others": 1}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"inputs": ("temp", "current"), "labels": ("a", "b")}, "text or numbers"),
        ({"task": "regress", "modality": "table", "time": "at"}, "Set data.window, or remove"),
        ({"task": "regress", "window": 4, "fill": 2}, "data.fill .* about data.time"),
        ({"task": "regress", "categories": ("mode",)}, "Add it to data.inputs"),
        ({"task": "causal-lm", "target": "response"}, "ignore data.target"),
        ({"task": "seq2seq", "missing": ("-",)}, "ignore data.missing"),
        ({"task": "regress", "labels": ("a", "b")}, "ignore data.labels"),
        ({"task": "regress", "modality": "table", "max_tokens": 9}, "ignore data.max_tokens"),
    ],
)
def test_job_that_would_be_misread_is_refused(tmp_path, data, cause):
    with pytest.raises(EdgeflError, match=cause):
        build(tmp_path, None, **data)
