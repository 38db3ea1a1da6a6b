"""Keeps the benchmarks able to run. Their figures at these sizes mean nothing."""

import json
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import benchmarks
from benchmarks.boards import serving_distributions
from benchmarks.faults.interruptions import measure_kills
from benchmarks.faults.schedules import measure_schedules
from benchmarks.reading import measure_reading
from edgefl import bench
from edgefl_models.errors import EdgeflError


def test_a_family_runs_all_of_its_parts_though_one_cannot_run(monkeypatch):
    def lacking(data_dir):
        raise EdgeflError(f"nothing in {data_dir}")

    monkeypatch.setattr(bench, "lacking", lacking, raising=False)
    monkeypatch.setattr(bench, "sound", lambda: {"met": True}, raising=False)
    parts = {"a": bench.ALL_PARTS, "a-1": "lacking", "a-2": "sound", "ab": "sound"}
    assert bench.Suite(bench.__name__, parts).run("a", None) == {
        "benchmark": "a",
        "met": False,
        "parts": {
            "a-1": {"met": False, "error": "nothing in None"},
            "a-2": {"benchmark": "a-2", "met": True},
        },
    }


@pytest.mark.slow
@pytest.mark.parametrize("broker_kind", ["mosquitto"], indirect=True)
def test_every_benchmark_is_found_and_small_ones_run_without_outside_data(broker_kind):
    for suite in (bench.SUITE, benchmarks.SUITE):
        for function in set(suite.benchmarks.values()) - {bench.ALL_PARTS}:
            assert callable(pkgutil.resolve_name(f"{suite.package}.{function}"))

    command = [sys.executable, "-m", "benchmarks", "pooled-exact", "--json"]
    exact = json.loads(subprocess.check_output(command, cwd=Path(benchmarks.__file__).parents[1]))
    assert (exact["benchmark"], exact["met"], exact["data"]) == ("pooled-exact", True, "made up")

    read = measure_reading(rows=12_000)
    assert (read["tenth"]["rows"], read["full"]["rows"]) == (1200, 12_000)
    assert "onnxruntime" in (serving := serving_distributions()) and "torch" not in serving
    assert measure_schedules(5)["met"]
    killed = measure_kills(2)
    assert set(killed["weights_sha256"].values()) == {killed["unbroken_weights_sha256"]}
