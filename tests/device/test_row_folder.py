import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

from edgefl_device.serving.row_folder import RowFolder, note_trained, read_tally
from edgefl_models.data import read_table


def numbers(folder, column="n"):
    table = read_table(folder, numbers=[column], growing=True)
    assert not table.skipped
    return table.numbers[column].tolist()


def test_new_folder_reads_as_no_rows(tmp_path):
    RowFolder(tmp_path, 1000)
    assert numbers(tmp_path) == []


def test_folder_stays_within_its_bound_and_keeps_the_newest_rows(tmp_path):
    rows = RowFolder(tmp_path, 2000)
    for first in range(0, 900, 3):
        rows.append([{"n": n} for n in range(first, first + 3)])
        assert sum(path.stat().st_size for path in tmp_path.glob("rows-*")) <= 2000
    kept = numbers(tmp_path)
    assert len(kept) > 180 and kept == list(range(900 - len(kept), 900))
    assert rows.held_bytes > 1800


def test_lower_bound_takes_effect_at_the_start_and_spares_other_files(tmp_path):
    (tmp_path / "mine.csv").write_text("n\n-1\n")
    rows = RowFolder(tmp_path, 2000)
    for n in range(150):
        rows.append([{"n": n}])
    assert RowFolder(tmp_path, 500).held_bytes <= 500
    assert (numbers(tmp_path)[0], numbers(tmp_path)[-1]) == (-1, 149)


def test_start_without_a_bound_drops_no_row(tmp_path, monkeypatch):
    monkeypatch.setattr("edgefl_device.serving.row_folder.DEFAULT_MAX_BYTES", 500)
    rows = RowFolder(tmp_path, 2000)
    for n in range(150):
        rows.append([{"n": n}])
    assert RowFolder(tmp_path).max_bytes == 2000
    (tmp_path / ".tally").unlink()  # as in a folder from before bounds were remembered
    RowFolder(tmp_path)
    assert numbers(tmp_path) == list(range(150))


def test_dropped_rows_are_counted_and_those_never_trained_on_apart(tmp_path):
    rows = RowFolder(tmp_path, 1000)
    for n in range(300):
        rows.append([{"n": n}])
        if n == 39:
            note_trained({path: path.stat().st_size for path in tmp_path.iterdir()})
    dropped, tally = 300 - len(numbers(tmp_path)), read_tally(tmp_path)
    assert (tally.dropped, tally.dropped_untrained) == (dropped, dropped - 40)


def test_half_line_from_a_power_cut_spoils_no_later_row(tmp_path):
    RowFolder(tmp_path, 1000).append([{"n": 1}])
    with next(tmp_path.glob("*.jsonl")).open("ab") as file:
        file.write(b'{"n":2\0\0\0')
    RowFolder(tmp_path, 1000).append([{"n": 3}])
    assert numbers(tmp_path) == [1, 3]


def test_write_that_finds_no_room_leaves_none_of_its_rows(tmp_path):
    rows = RowFolder(tmp_path, 10**6)
    rows.append([{"n": 1}])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            rows.append([{"n": 2}] * 100)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    rows.append([{"n": 3}])
    assert numbers(tmp_path) == [1, 3]


def test_rows_from_many_threads_all_arrive(tmp_path):
    rows = RowFolder(tmp_path, 4000)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: rows.append([{"n": n}]), range(200)))
    assert sorted(numbers(tmp_path)) == list(range(200))


def test_rows_of_a_job_with_other_columns_are_set_aside(tmp_path):
    rows = RowFolder(tmp_path, 1000)
    rows.append([{"n": 1}])
    rows.append([{"m": 2}])
    assert numbers(tmp_path, "m") == [2]
    assert [path.read_text() for path in tmp_path.glob("*.old")] == ['{"n":1}\n']
