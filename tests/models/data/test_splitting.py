import re
from collections import Counter

import numpy as np
import pytest

from edgefl_models.data import hold_out, partition, read_table
from edgefl_models.errors import EdgeflError
from edgefl_models.settings import DataSettings

ROWS = DataSettings(task="classify", inputs=("x",), target="label")
WINDOWS = DataSettings(task="classify", inputs=("x",), target="label", window=5, group="take")


@pytest.fixture
def path(tmp_path):
    """Row n holds n and a half, with a decimal comma."""
    path = tmp_path / "data.csv"
    rows = (f"{n},5;00{n // 100};t{n // 20};Shed {n % 3}\n" for n in range(400))
    path.write_text("A title\nX;Label;Take;Site\n" + "".join(rows))
    return path


def numbers(path):
    return [int(x - 0.5) for x in read_table(path, numbers=["x"]).numbers["x"]]


def texts(path, name):
    return list(read_table(path, text=[name]).text[name])


def test_a_fifth_of_each_label_is_held_out(path, tmp_path):
    train, test = hold_out(path, ROWS, tmp_path / "out", seed=0)
    assert sorted(numbers(train) + numbers(test)) == list(range(400))
    assert Counter(texts(test, "label")) == {f"00{n}": 20 for n in range(4)}


def test_sensor_groups_are_held_out_whole(path, tmp_path):
    train, test = hold_out(path, WINDOWS, tmp_path, seed=0)
    assert not set(texts(train, "take")) & set(texts(test, "take"))
    assert len(numbers(test)) == 80


def test_sensor_log_without_groups_is_held_out_in_whole_windows(path, tmp_path):
    data = DataSettings(task="classify", inputs=("x",), target="label", window=5)
    windows = np.reshape(numbers(hold_out(path, data, tmp_path, seed=0)[1]), (-1, 5))
    assert len(windows) == 16 and (np.diff(windows) == 1).all()


@pytest.mark.parametrize("data", [ROWS, WINDOWS])
@pytest.mark.parametrize("scheme", ["iid", "dirichlet:0.01", "dirichlet:5"])
@pytest.mark.parametrize("devices", [1, 7, 30])
def test_every_row_goes_to_one_device_and_none_is_left_without(
    path, tmp_path, data, scheme, devices
):
    shares = partition(path, data, scheme, devices, tmp_path, seed=1)
    assert len({share.name for share in shares}) == devices
    assert sorted(n for share in shares for n in numbers(share.path)) == list(range(400))
    for share in shares:
        assert share.rows == len(numbers(share.path)) > 0
        assert share.labels == Counter(texts(share.path, "label"))
        assert share.rows % ((20 if devices <= 20 else 5) if data.window else 1) == 0


def test_the_seed_decides_the_shares_and_a_small_alpha_skews_them(path, tmp_path):
    def labels(scheme, seed):
        return [share.labels for share in partition(path, ROWS, scheme, 4, tmp_path, seed)]

    assert labels("dirichlet:0.1", 1) == labels("dirichlet:0.1", 1) != labels("dirichlet:0.1", 2)
    assert sum(map(len, labels("dirichlet:0.1", 1))) < sum(map(len, labels("iid", 1))) == 16


def test_a_column_gives_a_device_for_each_value(path, tmp_path):
    shares = partition(path, ROWS, "column:site", None, tmp_path, seed=0)
    assert [set(texts(share.path, "site")) for share in shares] == [{f"Shed {n}"} for n in range(3)]
    assert all(re.fullmatch("[a-z0-9-]{1,63}", share.name) for share in shares)


@pytest.mark.parametrize(
    ("scheme", "devices", "cause"),
    [
        ("dirichlet:0", 2, "above 0"),
        ("random", 2, '"iid"'),
        ("iid", 401, "only 400 rows"),
        ("column:site", 4, "3 different values"),
        ("column:cite", None, 'Did you mean "Site"'),
    ],
)
def test_impossible_partition_names_the_cause(path, tmp_path, scheme, devices, cause):
    with pytest.raises(EdgeflError, match=cause):
        partition(path, ROWS, scheme, devices, tmp_path, seed=0)


def test_bad_cell_is_reported_in_the_users_file_and_not_in_a_copy(path, tmp_path):
    path.write_text(path.read_text().replace("\n7,5;", "\nseven;"))
    with pytest.raises(EdgeflError, match=r"data\.csv, line 10"):
        hold_out(path, ROWS, tmp_path, seed=0)


def test_plain_text_is_cut_into_contiguous_parts(tmp_path):
    text = "".join(f"line {n:03} of the tale\n" for n in range(200))
    (path := tmp_path / "tale.txt").write_text(text)
    train, test = hold_out(path, DataSettings(), tmp_path, seed=0)
    assert train.read_text() + test.read_text() == text and len(texts(test, "text")) == 20
    shares = partition(path, DataSettings(), "dirichlet:0.3", 5, tmp_path, seed=0)
    assert "".join(share.path.read_text() for share in shares) == text
