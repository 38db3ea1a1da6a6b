"""Files that could be misread without anyone noticing."""

import pytest

from edgefl_models.data import guess_data, hold_out, lines, partition, read_table
from edgefl_models.errors import EdgeflError
from edgefl_models.settings import DataSettings


@pytest.fixture
def save(tmp_path):
    def save(content, name="data.csv"):
        (tmp_path / name).write_text(content, encoding="utf-8")
        return tmp_path / name

    return save


def rows(path, *names, **options):
    return list(zip(*read_table(path, text=names, **options).text.values(), strict=True))


@pytest.mark.parametrize("block", [7, lines.BLOCK_CHARACTERS])
@pytest.mark.parametrize(
    "second",
    ["Acc X,Y,LABEL\n1,2,a\n", "y,label,acc_x\n2,a,1\n2,a,1\n", '\ufeff"label",y,acc_x\na,2,1\n'],
)
def test_joined_files_follow_their_own_headers(save, monkeypatch, second, block):
    monkeypatch.setattr(lines, "BLOCK_CHARACTERS", block)
    path = save("acc_x,y,label\n1,2,a\n" + second + "acc_x,y,label\n1,2,a\n")
    assert rows(path, "acc_x", "y", "label") == [("1", "2", "a")] * (second.count("\n") + 1)


def test_joined_json_lines_may_each_have_a_byte_order_mark(save):
    assert rows(save('\ufeff{"text": "a"}\n' * 2, "data.jsonl"), "text") == [("a",), ("a",)]


def test_heading_may_be_wrapped(save):
    assert rows(save('text,"true\nlabel"\nhi,a\n'), "text", "true_label") == [("hi", "a")]
    assert rows(save('text,label,"Notes\n(any)"\nhi,a,\n'), "text", "label") == [("hi", "a")]


@pytest.mark.parametrize("middle", ["send it to my mum,text\n", "write,text\nsend,text\n"])
def test_label_that_spells_a_column_is_not_the_header(save, middle):
    with pytest.raises(EdgeflError, match='no column "text"'):
        rows(save(f"query,intent\nhi there,greet\n{middle}stop it,halt\n"), "text")


def test_title_as_wide_as_the_table_is_not_its_header(save, tmp_path):
    path = save("Commands, March\ntext,label\n" + "turn it on,on\nturn it off,off\n" * 4)
    assert guess_data(path, DataSettings()).target == "label"
    assert rows(path, "text")[0] == ("turn it on",)
    path = save("Phrases, March\nde,en\n" + "ich bin,I am\n" * 4)
    data = DataSettings(task="seq2seq", inputs=("de",), target="en")
    assert [share.rows for share in partition(path, data, "iid", 4, tmp_path, 0)] == [1] * 4


@pytest.mark.parametrize(
    "table",
    [
        'on,"start\non,cut 5"\n',
        'off,stop\non,"start\noff,cut 5"\n',
        '"start,1.5\nhalt,2.5\ncut 5",3.5\n',
        '"start,on\n\ncut 5",on\n',
    ],
)
def test_two_stray_quotes_swallow_no_rows_in_any_column(save, table):
    path = save("a,b\n" + table)
    with pytest.raises(EdgeflError, match=r"joins \d rows"):
        rows(path, "a", "b")


def test_quotation_over_several_tab_separated_rows_leaves_them_apart(save):
    path = save('a\tb\n"It is\tEs ist\nso."\tso.\n', "data.tsv")
    assert rows(path, "a", "b") == [('"It is', "Es ist"), ('so."', "so.")]


def test_letter_with_a_comma_on_each_line_is_one_cell(save):
    letter = "Dear Ada,\n\nwell, it works.\nBye"
    assert rows(save(f'a,b\n"{letter}",kind\n'), "a", "b") == [(letter, "kind")]


@pytest.mark.parametrize("table", ["x;y\n1,500;1,234,567\n", "x\ty\n1.500\t1.234.567\n"])
def test_thousands_are_not_taken_for_fractions_beside_millions(save, table):
    with pytest.raises(EdgeflError, match=r"line 2: .*ambiguous"):
        read_table(save(table), numbers=["x", "y"])


@pytest.mark.parametrize("newest", ["", "x,la", "x, label\n", "Log\nx,label\n3,a\n"])
def test_loggers_newest_txt_file_counts_for_what_it_holds(save, tmp_path, newest):
    save("x,label\n1,a\n", "1.txt")
    save("x,label\n2,a\n", "2.txt")
    save(newest, "3.txt")
    save(newest, "4.txt")
    expected = [("1", "a"), ("2", "a")] + [("3", "a")] * 2 * ("3" in newest)
    assert rows(tmp_path, "x", "label", growing=True) == expected


def test_empty_table_does_not_hide_a_folders_plain_text(save, tmp_path):
    save("once upon a time\n", "tale.txt")
    save("")
    assert rows(tmp_path, "text") == [("once upon a time",)]


def test_spoiled_header_costs_a_device_only_that_file(save, tmp_path):
    save("x,label\n1,a\n", "1.csv")
    save("\0\0\0\0bel\n2,a\n", "2.csv")
    table = read_table(tmp_path, text=["x", "label"], growing=True)
    assert (table.rows, table.skipped) == (1, {"file without the job's columns": 2})
    with pytest.raises(EdgeflError, match=r"2\.csv"):
        rows(tmp_path, "x", "label")
    save("y,label\n" + "2,a\n" * 20, "2.csv")
    with pytest.raises(EdgeflError, match=r'2\.csv has no column "x".*21 cannot be read'):
        rows(tmp_path, "x", "label", growing=True)


def test_plain_text_stands_for_any_one_text_column(save):
    path = save("the lamp\nSource\nthe fan\n", "lines.txt")
    assert rows(path, "source") == [("the lamp",), ("Source",), ("the fan",)]
    with pytest.raises(EdgeflError, match="no header"):
        read_table(save("1,2\n3,4\n", "log.txt"), numbers=["x"])


def test_simulation_keeps_a_folders_sensor_files_apart(save, tmp_path, tmp_path_factory):
    for file in range(10):
        save("x,label\n" + f"{file},walk\n" * 7, f"{file}.csv")
    data = DataSettings(task="classify", inputs=("x",), target="label", window=5)
    folder = tmp_path_factory.mktemp("copies")
    train, test = hold_out(tmp_path, data, folder, seed=0)
    seen = []
    for path in [test, *(share.path for share in partition(train, data, "iid", 2, folder, 0))]:
        table = read_table(path, text=["x"])
        assert table.gaps == list(range(7, table.rows, 7)) != []
        seen += table.text["x"].values
    assert sorted(seen) == list("0123456789")
