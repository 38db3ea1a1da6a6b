"""Parquet and gzip, as pandas and Spark save them, give what the same CSV file gives."""

import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from edgefl_models.data import profile_data, read_table
from edgefl_models.errors import EdgeflError
from edgefl_models.settings import DataSettings

ROWS = 60
RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "time": pd.date_range("2024-03-01", periods=ROWS, freq="500ms"),
        "machine": ["pump"] * 30 + ["fan"] * 30,
        "temp": np.where(np.arange(ROWS) == 7, np.nan, RANDOM.normal(20, 5, ROWS).round(3)),
        "on": RANDOM.random(ROWS) < 0.5,
        "label": RANDOM.integers(3, size=ROWS),
    }
)
ZONED = FRAME.time.dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin")
WAYS = {
    "plain.parquet": FRAME.to_parquet,
    "row-groups.pq": lambda path: FRAME.to_parquet(path, row_group_size=7, compression="zstd"),
    "packed.parquet.gzip": lambda path: FRAME.to_parquet(path, compression="gzip"),
    "time-as-index.parquet": FRAME.set_index("time").to_parquet,
    "left-over-index.parquet": FRAME.set_index(RANDOM.permutation(999)[:ROWS]).to_parquet,
    "zone.parquet": FRAME.assign(time=ZONED).to_parquet,
    "narrow-types.parquet": FRAME.astype(
        {"machine": "category", "temp": "float32", "on": "boolean", "label": "float64"}
    ).to_parquet,
    "spark.snappy.parquet": lambda path: FRAME.to_parquet(
        path, use_deprecated_int96_timestamps=True
    ),
    "partitioned": lambda path: FRAME.to_parquet(path, partition_cols=["machine"]),
    "packed.csv.gz": lambda path: FRAME.to_csv(path, index=False),
    "packed.csv.gzip": lambda path: FRAME.to_csv(path, index=False, compression="gzip"),
    "packed.jsonl.gz": lambda path: FRAME.to_json(
        path, orient="records", lines=True, date_format="iso"
    ),
}


@pytest.mark.parametrize("name", WAYS)
def test_file_gives_the_frame_that_was_saved(tmp_path, name):
    WAYS[name](path := tmp_path / name)
    found = profile_data(path, DataSettings())
    assert (set(found.data.inputs), found.time) == ({"machine", "temp", "on"}, "time")
    table = read_table(path, text=["machine", "label"], numbers=["temp", "on"], time="time")
    order = table.times.argsort()
    assert table.times[order].tolist() == [1709251200 + row / 2 for row in range(ROWS)]
    for column in ("temp", "on"):
        np.testing.assert_array_equal(table.numbers[column][order], FRAME[column].astype("f4"))
    for column in ("machine", "label"):
        assert [table.text[column][row] for row in order] == list(map(str, FRAME[column]))


def test_fields_of_a_struct_are_columns_and_a_list_is_named(tmp_path):
    rows = [{"meter": {"phase": {"amps": n}, "volts": 230}, "tags": [n]} for n in (1.5, None)]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet")
    numbers = read_table(path, numbers=["meter.phase.amps", "meter.volts"]).numbers
    assert str([each.tolist() for each in numbers.values()]) == "[[1.5, nan], [230.0, 230.0]]"
    with pytest.raises(EdgeflError, match='"tags" has the type list'):
        read_table(path, numbers=["tags"])


def test_bad_cell_is_named_by_its_row(tmp_path):
    pd.DataFrame({"x": ["1", "12 kg"]}).to_parquet(path := tmp_path / "a.parquet")
    with pytest.raises(EdgeflError, match=r'a\.parquet, row 2: column "x" holds "12 kg"'):
        read_table(path, numbers=["x"])


def test_unfinished_file_is_an_error_except_on_a_device(tmp_path):
    FRAME.to_parquet(whole := tmp_path / "1.parquet")
    (tmp_path / "2.parquet").write_bytes(whole.read_bytes()[:-20])
    with pytest.raises(EdgeflError, match=r"2\.parquet cannot be read as Parquet"):
        read_table(tmp_path, numbers=["temp"])
    table = read_table(tmp_path, numbers=["temp"], growing=True)
    assert (table.rows, sum(table.skipped.values())) == (ROWS, 1)


def test_missing_library_is_named_with_its_install_command(tmp_path, monkeypatch):
    FRAME.to_parquet(tmp_path / "a.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(EdgeflError, match=r"pip install 'edgefl\[parquet\]'"):
        read_table(tmp_path, numbers=["temp"], growing=True)
