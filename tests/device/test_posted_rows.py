import json

import edgefl
from edgefl_device.serving.posted_rows import learnable, read_rows
from edgefl_models.data import read_table
from edgefl_models.package import ModelPackage

NESTED_JOB = """
[data]
task = "classify"
inputs = ["at.x", "at.y", "open"]
target = "side"
"""


def test_rows_are_posted_as_a_logger_writes_them(tmp_path):
    (tmp_path / "job.toml").write_text(NESTED_JOB)
    rows = [
        {"at": {"x": n % 7, "y": n % 5 / 2}, "open": n % 3 == 0, "side": ("left", "right")[n % 2]}
        for n in range(60)
    ]
    (tmp_path / "sample.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    gateway = edgefl.Gateway(tmp_path / "gateway")
    gateway.init(
        job=tmp_path / "job.toml", broker="mqtt://127.0.0.1:1", sample=tmp_path / "sample.jsonl"
    )
    task = ModelPackage(tmp_path / "gateway/job-1/kit").task

    posted = b'{"at": {"x": 3, "y": 0.5}, "open": true, "side": "left", "unused": {"a": 1}}'
    (kept,) = learnable(read_rows(posted), task)
    (tmp_path / "kept.jsonl").write_text(json.dumps(kept) + "\n")
    table = read_table(tmp_path / "kept.jsonl", **task.columns()._asdict())
    assert {name: list(column) for name, column in table.numbers.items()} == {
        "at.x": [3],
        "at.y": [0.5],
        "open": [1],
    }
