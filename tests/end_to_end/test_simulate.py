import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

import edgefl
from deployment import LABELS, TINY_JOB, UNMASKED, fail, in_process, run, succeed, wait_for
from edgefl.simulation.fleet import EDGEFL
from edgefl.transport.address import parse_address
from edgefl.transport.connection import Connection


@pytest.fixture
def simulate(tmp_path, rows_file):
    job, out = tmp_path / "job.toml", tmp_path / "out"
    job.write_text(TINY_JOB + "[simulate]\ndevices = 3\nworkers = 1\n")

    def run(*options):
        in_process("simulate", job, "--train", rows_file, "--out", out, *options)
        return json.loads((out / "report.json").read_text())

    return run


def test_the_demo_learns_digits_and_says_where_the_results_are(tmp_path):
    printed = succeed("simulate", cwd=tmp_path)
    report = json.loads((tmp_path / "edgefl-out/report.json").read_text())
    assert report["metric"] == "accuracy" and report["score"] >= 0.93
    assert abs(report["score"] - report["onnx_score"]) <= 0.005
    assert (
        report["warnings"] == [] and report["secure_sum"] is report["job"]["privacy"]["secure_sum"]
    )
    assert 0.1 < report["baseline_score"] < 0.2 and [*report["recall"]] == [*"0123456789"]
    assert report["job"]["model"]["name"] == "moe"
    assert len({device["rows"] for device in report["devices"]}) > 1
    assert "float32 would cost" in printed and "edgefl-out/report.html" in printed
    assert (tmp_path / "edgefl-out/model/model.onnx").is_file()


@pytest.mark.slow
def test_a_second_run_sets_another_model_aside_with_its_report(simulate, tmp_path):
    out, weights = tmp_path / "out", "model/weights.bin"
    simulate()
    first, model = simulate(), (out / weights).read_bytes()
    assert not (out / "earlier").exists()
    simulate("--set", "seed=1")
    assert (out / "earlier/1" / weights).read_bytes() == model != (out / weights).read_bytes()
    assert json.loads((out / "earlier/1/report.json").read_text()) == first


@pytest.mark.slow
@pytest.mark.parametrize("broker_kind", ["mosquitto"], indirect=True)
def test_a_seed_gives_the_same_weights_everywhere_on_either_broker(simulate, broker_kind):
    first = simulate("--broker", "embedded", "--set", "simulate.workers=2")
    second = simulate("--broker", broker_kind)
    hashes = {
        party["weights_sha256"] for run in (first, second) for party in [run, *run["devices"]]
    }
    assert len(hashes) == 1 and len(first["devices"]) == len(second["devices"]) == 3
    assert simulate("--set", "seed=1")["weights_sha256"] not in hashes


@pytest.mark.parametrize(
    "broker_kind", [pytest.param("embedded", marks=pytest.mark.slow), "mosquitto"], indirect=True
)
def test_a_subscriber_to_everything_reads_nothing_and_counts_the_reported_bytes(simulate, broker):
    heard = []
    listener = Connection(parse_address(broker.url), "", ["#"], lambda *got: heard.append(got))
    # Uncompressed and in several chunks, the weights would be easiest to spot.
    settings = [UNMASKED, "exchange.codec=none", "model.width=64", "train.lr=0.002"]
    report = simulate("--broker", broker.url, *(f"--set={setting}" for setting in settings))
    listener.close()

    assert report["up_bytes"] > report["float32_bytes"] > 2 * 60 * 1024
    assert max(len(payload) for _, payload in heard) <= 60 * 1024
    everything = b"".join(payload for _, payload in heard)
    assert not any(word.encode() in everything for word in (*LABELS, "accuracy", "backbone"))
    # The top bytes of float32 values take few of the 256 values; ciphertext takes them evenly.
    largest = max((payload for _, payload in heard), key=len)
    assert max(map(largest.count, range(256))) < 2 * len(largest) / 256

    def counted(*directions):
        return sum(
            len(payload) * (3 if topic.split("/")[2] == "all" else 1)
            for topic, payload in heard
            if topic.split("/")[2] in directions
        )

    up, down = 3 * report["up_bytes"], 3 * report["down_bytes"]
    assert counted("up") / 3 == pytest.approx(up + report["setup_up_bytes"], rel=0.02)
    assert counted("down", "all") / 3 == pytest.approx(down + report["setup_bytes"], rel=0.02)


@pytest.mark.parametrize(
    ("setting", "models"),
    [
        ("method=central", 1),
        ("method=local", 3),
        pytest.param("exchange.codec=kmeans", 1, marks=pytest.mark.slow),
        ("exchange.codec=trustformer", 3),
    ],
)
def test_every_method_and_codec_learns(simulate, setting, models):
    report = simulate("--set", setting, "--set", "train.steps=20", "--set", UNMASKED)
    assert report["score"] > 0.9 and report["onnx_score"] > 0.9
    assert (report["up_bytes"] == 0) == setting.startswith("method")
    assert any("own model" in note for note in report["notes"]) == (models > 1)
    assert [record["round"] for record in report["rounds"]] == [1, 2, 3]


def test_two_devices_are_simulated_unmasked_and_told_so(simulate):
    report = simulate("--set", "simulate.devices=2", "--set", "round.quorum=2")
    assert not report["secure_sum"] and report["score"] >= 0.9
    assert any("not masked" in note for note in report["notes"])


def test_updates_are_masked_by_default_and_learn_over_a_lossy_link(simulate):
    report = simulate("--set", "simulate.faults.lost=0.02")
    assert report["secure_sum"] and report["score"] >= 0.9
    assert {device["weights_sha256"] for device in report["devices"]} == {report["weights_sha256"]}
    assert [(each["devices"], each["loss"] > 0) for each in report["rounds"]] == [(3, True)] * 3


@pytest.mark.slow
def test_a_file_alone_is_enough_and_what_was_picked_is_printed(tmp_path, rows_file):
    rows_file.write_text(rows_file.read_text().replace("x,y,side", "east,north,side"))
    short = "--set=rounds=2", "--set=simulate.workers=1"
    done = run("simulate", "--train", rows_file, *short, cwd=tmp_path)
    assert done.returncode == 0
    assert "task classify; inputs east, north; target side" in done.stderr
    assert "held out" in done.stderr


def test_a_bad_row_is_named_and_nothing_is_written(tmp_path, rows_file):
    rows_file.write_text(rows_file.read_text() + "1.0,oops,north\n")
    (tmp_path / "job.toml").write_text(TINY_JOB)
    message = fail("simulate", "job.toml", "--train", rows_file, cwd=tmp_path)
    assert "rows.csv, line 302" in message and "oops" in message
    assert not (tmp_path / "edgefl-out").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--test", "tset.csv", "--set", "data.validation=rows.csv"], "tset.csv"),
        (["--set", "simulate.faults.away=0.5", "--set", "round.quorum=3"], "leaves 2 devices"),
        (["--set", "privacy.secure_sum=true", "--set", "privacy.threshold=5"], "only 4 devices"),
    ],
)
def test_a_run_that_cannot_end_well_is_refused_before_its_rounds(
    tmp_path, rows_file, options, cause
):
    (tmp_path / "job.toml").write_text(TINY_JOB)
    endless = ["--set", "rounds=1000000"]
    assert cause in fail(
        "simulate", "job.toml", "--train", rows_file, *endless, *options, cwd=tmp_path
    )


def descendants(pid):
    files = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in files for child in file.read_text().split()]
    return children + [each for child in children for each in descendants(child)]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    "how", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGKILL]
)
def test_an_interrupted_simulation_leaves_no_process(tmp_path, rows_file, how):
    (tmp_path / "job.toml").write_text(TINY_JOB)
    command = [*EDGEFL, "simulate", "job.toml", "--train", rows_file, "--set", "rounds=100000"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True
    ) as simulation:
        next(line for line in simulation.stderr if line.startswith("round 1/"))
        started = descendants(simulation.pid)
        simulation.send_signal(how)
        assert "Traceback" not in simulation.stderr.read()
    assert len(started) >= 3 and simulation.returncode != 0
    wait_for(lambda: not any(map(is_alive, started)))
    assert not (tmp_path / "edgefl-out").exists()


def test_a_score_that_the_baseline_beats_is_warned_of_everywhere(tmp_path):
    rows = [{"a": n % 7, "b": n % 5, "c": n % 3, "y": n % 7 + n % 5} for n in range(90)]
    shifted = tmp_path / "shifted.jsonl"
    shifted.write_text("".join(json.dumps(row | {"y": row["y"] + 100}) + "\n" for row in rows))
    job = {"method": "central", "rounds": 1, "data": {"task": "regress", "target": "y"}}
    job |= {"model": {"width": 8, "layers": 1}, "simulate": {"devices": 2, "partition": "iid"}}
    report = edgefl.simulate(job, train=rows, test=shifted, out=tmp_path / "out", quiet=True)
    assert report.metric == "rmse" and report.score > 90 and report.baseline_score < 3
    assert "no better than" in report.warnings[-1] and not report.secure_sum
    assert report.page.read_text().count(report.warnings[-1]) == 1

    printed = json.loads(succeed("evaluate", report.bundle, shifted, "--json"))
    assert (printed["metric"], printed["score"]) == ("rmse", report.onnx_score)
    assert printed["warnings"] == report.warnings[-1:] and "pearson" in printed["other_scores"]
    assert "missing.csv" in fail("evaluate", report.bundle, tmp_path / "missing.csv")


def test_inspect_says_what_a_job_would_pick(rows_file):
    assert json.loads(succeed("inspect", rows_file, "--json"))["target"] == "side"
