import asyncio
import json
import logging
import math
import os
import shutil
import signal
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pandas as pd
import pytest
import torch
from tensorboardX.proto.event_pb2 import Event

import edgefl
from deployment import TINY_JOB, in_process, succeed, write_rows
from edgefl.simulation.progress import Progress
from edgefl_models.frames import as_rows

JOB = msgspec.toml.decode(TINY_JOB) | {"simulate": {"devices": 2, "workers": 1}}
ROW = {"x": 3, "y": 0, "side": "east"}


def state_of_the_process():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    levels = [logging.getLogger(name).level for name in (None, "edgefl", "asyncio")]
    generator = torch.get_rng_state().tolist()
    return (
        handlers,
        levels,
        [*logging.root.handlers],
        Path.cwd(),
        torch.get_num_threads(),
        generator,
    )


def children():
    files = Path("/proc/self/task").glob("*/children")
    return {pid for file in files for pid in file.read_text().split()}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One fleet, started as a notebook may: off the main thread, within a running loop."""
    folder, records = tmp_path_factory.mktemp("api"), []
    train = pd.read_csv(write_rows(folder / "train.csv", 180, seed=1))
    test = pd.read_csv(write_rows(folder / "test.csv", 60, seed=2)).to_dict("records")
    trackers = [edgefl.TensorBoard(folder / "board"), edgefl.MLflow(folder / "mlruns")]

    async def cell():
        torch.set_num_threads(2)
        before = state_of_the_process()
        report = edgefl.simulate(
            JOB,
            settings={"rounds": 4},
            train=train,
            test=test,
            out=str(folder / "run"),
            on_round=[records.append, *trackers],
        )
        return report, (before, state_of_the_process())

    with ThreadPoolExecutor(1) as pool:
        report, states = pool.submit(asyncio.run, cell()).result()
    return SimpleNamespace(folder=folder, report=report, records=records, states=states)


def curve(report, key):
    return [(each["round"], pytest.approx(each[key])) for each in report.rounds if key in each]


def test_a_report_has_each_key_of_its_file_and_a_bundle_that_answers(run):
    stored = json.loads((run.folder / "run/report.json").read_text())
    assert {key: getattr(run.report, key) for key in stored} == stored == run.report.to_dict()
    assert edgefl.Report.__annotations__.keys() == {*stored, "bundle", "page"}
    assert len(run.report.rounds) == 4 and run.report.score > 0.9
    assert run.report.job["data"]["train"].startswith("180 rows")
    (answer,) = edgefl.Predictor(run.report.bundle).predict([ROW])
    assert edgefl.Predictor(run.report.bundle).predict(pd.DataFrame([ROW])) == [answer]
    assert answer["prediction"] == "east"
    assert "<svg" in run.report._repr_html_()


def test_a_simulation_leaves_the_callers_process_as_it_was(run):
    before, after = run.states
    assert before == after


def test_a_callback_gets_each_round_once_with_its_score(run):
    assert run.records == run.report.rounds and "score" in run.records[-1]


def test_a_record_waits_for_a_score_that_comes_after_later_rounds():
    records, empty = [], {"devices": 2, "seconds": 1.0, "up_bytes": 8, "down_bytes": 4}
    progress = Progress(3, quiet=True, on_round=[records.append])
    for number, score in [(0, None), (1, None), (2, None), (3, None), (2, 0.5), (2, 0.5)]:
        progress.on_record(empty | {"round": number, "score": score})
        progress.pass_on(2, up_to=progress.last_scored)
    assert [(each["round"], each.get("score")) for each in records] == [(1, None), (2, 0.5)]


def test_tensorboard_gets_each_value_once_at_its_round(run):
    (file,), logged = (run.folder / "board").iterdir(), {}
    with file.open("rb") as events:
        while header := events.read(12):  # a length, then the event, each with a checksum
            event = Event.FromString(events.read(struct.unpack("<QI", header)[0] + 4)[:-4])
            for value in event.summary.value:
                logged.setdefault(value.tag, []).append((event.step, value.simple_value))
    for key in ("score", "loss", "up_bytes"):
        assert logged[key] == curve(run.report, key)
    assert logged["test_score"] == [(4, pytest.approx(run.report.score))]


def test_mlflow_gets_a_finished_run_and_sends_no_telemetry(run):
    from mlflow import MlflowClient
    from mlflow.telemetry.client import get_telemetry_client

    client = MlflowClient((run.folder / "mlruns").as_uri())
    (found,) = client.search_runs([client.get_experiment_by_name("edgefl").experiment_id])
    assert (found.info.status, found.data.params["train.steps"]) == ("FINISHED", "10")
    for key in ("score", "loss"):
        history = client.get_metric_history(found.info.run_id, key)
        assert [(each.step, each.value) for each in history] == curve(run.report, key)
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true" and get_telemetry_client() is None


@pytest.mark.parametrize(
    ("tracker", "module"), [("TensorBoard", "tensorboardX"), ("MLflow", "mlflow")]
)
def test_a_missing_extra_is_named_with_its_command(tracker, module, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(edgefl.EdgeflError, match=rf"pip install 'edgefl\[{tracker.lower()}\]'"):
        getattr(edgefl, tracker)(tmp_path)


def test_runs_in_folders_of_one_name_stay_apart(run, tmp_path):
    copies = [shutil.copytree(run.folder / "run", tmp_path / name) for name in ("a/x", "b/x", "y")]
    comparison = edgefl.compare([*copies, run.report, run.report])
    assert comparison.names == ["a/x", "b/x", "y", "run", "run (2)"]
    assert all(f"</i>{name}<" in comparison.html for name in comparison.names)
    assert edgefl.compare({"mine": run.report}).names == ["mine"]


def test_a_comparison_replaces_only_a_comparison(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for count in (1, 2):
        in_process("compare", *[run.folder / "run"] * count)
        assert f"Runs: {count}" in Path("comparison.html").read_text()
    page = run.report.page.read_bytes()
    with pytest.raises(edgefl.EdgeflError, match="is not a comparison"):
        edgefl.compare([run.report], out=run.report.page)
    assert run.report.page.read_bytes() == page


def test_a_frame_keeps_its_digits_and_its_gaps():
    frame = pd.DataFrame(
        {
            "id": pd.array([2**62 + 1, None], "Int64"),
            "x": [0.1 + 0.2, math.nan],
            "text": ["NA", None],
            7: pd.to_datetime(["2020-01-02 03:04:05.000000006", None]),
        }
    )
    full = {"id": 2**62 + 1, "x": 0.1 + 0.2, "text": "NA", "7": "2020-01-02 03:04:05.000000006"}
    assert as_rows("train", frame) == [full, dict.fromkeys(full)]
    rows = [{"a": np.int64(3), "b": pd.NA}, {"c": np.float32(0.5)}]
    assert json.dumps([[*row.values()] for row in as_rows("train", rows)]) == (
        "[[3, null, null], [null, null, 0.5]]"
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"job": JOB}, "The job names no training data"),
        ({"job": 5}, "5 is not a path"),
        ({"settings": {"train.step": 1}}, "Did you mean train.steps"),
        ({"train": []}, "train has no rows"),
        ({"train": {"x": 1e39}}, "train is a dict"),
        ({"train": ["lights out"]}, "train, row 1: 'lights out' is not a dict"),
        ({"train": pd.DataFrame([[1, 2]], columns=["x", "x"])}, "the same name"),
        (
            {"job": JOB, "train": [ROW] * 20 + [ROW | {"x": 1e39}]},
            '^train, row 21: column "x" holds',
        ),
        ({"on_round": "tensorboard"}, "on_round holds"),
        ({"out": Path(__file__, "run")}, "is a file"),
    ],
)
def test_a_bad_argument_is_refused_and_nothing_is_written(arguments, cause, tmp_path):
    with pytest.raises(edgefl.EdgeflError, match=cause):
        edgefl.simulate(**{"out": tmp_path / "run"} | arguments)
    assert not (tmp_path / "run").exists()


def test_importing_edgefl_loads_nothing_and_no_name_needs_torch():
    code = """if True:
        import sys, edgefl
        assert not [name for name in sys.modules if name.startswith(("edgefl.", "edgefl_"))]
        import edgefl.audit, edgefl.cli
        assert all(callable(getattr(edgefl, name)) for name in edgefl.__all__)
        assert not {"torch", "pandas", "mlflow", "tensorboardX"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_rows_from_python_train_the_weights_that_their_file_does(run, tmp_path):
    (tmp_path / "job.toml").write_bytes(msgspec.toml.encode(JOB | {"rounds": 4}))
    files = ["--train", run.folder / "train.csv", "--test", run.folder / "test.csv"]
    flags = ["--tensorboard", tmp_path / "board", "--mlflow", tmp_path / "mlruns"]
    succeed("simulate", tmp_path / "job.toml", *files, *flags, "--out", tmp_path)
    assert edgefl.Report(tmp_path).weights_sha256 == run.report.weights_sha256
    assert [*tmp_path.glob("board/events*")] and [*tmp_path.glob("mlruns/*/*/metrics/score")]


@pytest.mark.slow
def test_ctrl_c_ends_every_process_and_writes_nothing(rows_file, tmp_path):
    before, during = children(), set()

    def press_ctrl_c(record):
        during.update(children())
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        edgefl.simulate(JOB, train=rows_file, out=tmp_path / "run", on_round=press_ctrl_c)
    assert during > before and children() == before and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_an_audit_returns_what_it_wrote(rows_file, tmp_path):
    found = edgefl.audit_job(JOB, settings={"data.train": rows_file, "rounds": 1}, out=tmp_path)
    assert found.findings == json.loads((tmp_path / "audit.json").read_text())
    assert found.findings["results"] and found.summary and found.page.is_file()


@pytest.mark.slow
def test_a_users_type_checker_sees_the_real_types(tmp_path):
    (tmp_path / "user.py").write_text(
        "import edgefl\n"
        "report = edgefl.simulate('job.toml', train=[{'x': 1}], on_round=print)\n"
        "reveal_type((report.score, report.bundle, edgefl.Gateway('g').export('b')))\n"
        "reveal_type((edgefl.Device('d').pack('f'), edgefl.Predictor('b').predict([])))\n"
        "edgefl.simulat()\n"
    )
    command = [sys.executable, "-m", "mypy", "--strict", "user.py"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    said = said.replace("builtins.", "")
    assert "tuple[float, pathlib.Path, int]" in said, said
    assert "tuple[bool, list[dict[str, object]]]" in said, said
    assert 'no attribute "simulat"' in said and "Found 1 error" in said, said
