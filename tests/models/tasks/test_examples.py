import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgefl_models.errors import EdgeflError
from edgefl_models.modalities.text import encoding
from edgefl_models.modalities.windows import Cut, cut_windows
from edgefl_models.package import load_examples


def test_unknown_labels_and_empty_cells_are_left_out_and_counted(toy, tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("a,b,c,label\n1,2,3,NA\n1,,3,NA\n1,2,3,\n1,2,3,7\n4,5,6,007\n")
    examples = load_examples(toy("rows").package, path)
    (batch,) = examples.batches(8)
    assert examples.skipped == {"empty cell": 2, "unknown label": 1}
    assert batch["values"].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert [toy("rows").package.spec.labels[each] for each in batch["target"]] == ["NA", "007"]


def test_file_without_examples_is_refused_with_the_cause(toy, tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("a,b,c,label\n1,2,3,other\n")
    with pytest.raises(EdgeflError, match=r"rows\.csv has no usable example.*unknown label: 1"):
        load_examples(toy("rows").package, path)


def test_growing_file_may_have_no_rows_yet(each_toy, tmp_path):
    path = tmp_path / "live.csv"
    path.write_text(",".join(each_toy.test_rows[0]) + "\n")
    assert len(load_examples(each_toy.package, path, growing=True)) == 0


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans(), st.integers(1, 9))), st.integers(2, 5))
def test_window_crosses_neither_a_group_nor_a_bad_row(runs, size):
    groups = np.array([group for group, _, rows in runs for _ in range(rows)], int)
    usable = np.array([good for _, good, rows in runs for _ in range(rows)], bool)
    windows = cut_windows(Cut(size, size), usable, np.flatnonzero(np.diff(groups)) + 1)
    expected, run = [], 0
    for row, good in enumerate(usable):
        run = (run if row and groups[row] == groups[row - 1] else 0) + 1 if good else 0
        if run and run % size == 0:
            expected.append(row - size + 1)
    assert windows.starts.tolist() == expected
    for start, slack in zip(windows.starts, windows.slack, strict=True):
        reach = slice(start, start + slack + size)
        assert reach.stop <= len(usable) and usable[reach].all() and len(set(groups[reach])) == 1


def test_window_does_not_span_two_files(toy, tmp_path):
    for name in ("monday.csv", "tuesday.csv"):
        (tmp_path / name).write_text("run,x,y,label\n" + "1,0.5,0.25,slow\n" * 15)
    assert len(load_examples(toy("windows").package, tmp_path)) == 2


def test_windows_take_less_memory_than_their_readings(toy, tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("run,x,y,label\n" + "1,0.5,0.25,slow\n" * 100_000)
    task = toy("windows").package.task
    table = task.read(path)
    tracemalloc.start()
    examples = task.examples(table)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(examples) == 10_000
    assert peak < sum(column.nbytes for column in table.numbers.values())


def test_answer_is_located_by_its_nearest_occurrence(toy, tmp_path):
    path = tmp_path / "questions.csv"
    rows = ["which,red now red,red,8", "which,red now red,red,", "which,red now,blue,0"]
    path.write_text("\n".join(["question,context,answer,answer_start", *rows]))
    examples = load_examples(toy("span-qa").package, path)
    batch = examples.take(np.arange(2), np.random.default_rng(0))
    assert (batch["target"][0] - batch["target"][1]).tolist() == [2, 2]
    assert examples.skipped == {"answer not in its context": 1}


def test_language_model_is_scored_on_each_token_once(toy):
    lm = toy("causal-lm")
    text = "".join(row["text"] + "\n" for row in lm.test_rows)
    targets = [batch["target"] for batch in load_examples(lm.package, lm.test_file).batches(1)]
    assert np.hstack(targets)[0].tolist() == lm.package.task.encoder.pieces(text).ids[1:]


@pytest.mark.parametrize("name", ["causal-lm", "masked-lm"])
def test_long_line_is_tokenized_in_parts_to_the_same_ids(toy, monkeypatch, name):
    encoder = toy(name).package.task.encoder
    text = "a pump  is called Pumpe,\nhere " * 50
    whole = encoder.pieces(text).ids
    monkeypatch.setattr(encoding, "CHARACTERS_AT_ONCE", 16)
    assert list(encoder.all_ids(text)) == whole
