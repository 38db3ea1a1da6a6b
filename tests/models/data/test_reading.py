import csv
import io
import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgefl_models.data import column_kinds, is_plain_text, lines, read_table
from edgefl_models.errors import EdgeflError

CLEAN = 'text,label,x\nturn on,NA,1.5\n"dim, then\nsay ""hi""",007,-0.25\nstop,1.0,1200\n'
ROWS = [("turn on", "NA", 1.5), ('dim, then\nsay "hi"', "007", -0.25), ("stop", "1.0", 1200.0)]
SEMICOLONS = 'text;label;x\nturn on;NA;1,5\n"dim, then\nsay ""hi""";007;-0,25\nstop;1.0;1.200,0\n'
SAVED = {
    "clean.csv": CLEAN,
    "byte-order-mark.csv": "\ufeff" + CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "no-last-line-end.csv": CLEAN.rstrip(),
    "semicolons.csv": SEMICOLONS,
    "excel-hint.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
    "tabs.txt": SEMICOLONS.replace(";", "\t"),
    "title.csv": "Commands, March 2024\n\n" + CLEAN,
    "padded-title.csv": "Commands;;\n;;\n" + SEMICOLONS + ";;\n",
    "blank-rows.csv": "\n" + CLEAN.replace("\nstop", "\n\n , ,\nstop") + "\n\n",
    "header-case.csv": CLEAN.replace("text,label,x", " Text ,LABEL,X"),
    "header-again.csv": CLEAN.replace("\nstop", "\ntext,label,x\nstop"),
    "spaces.csv": CLEAN.replace(",NA,", ", NA , ").replace('",007', '", "007"'),
    "trailing-delimiter.csv": CLEAN.replace("5\n", "5,\n"),
    "index-and-order.csv": ',x,label,text\n0,1.5,NA,turn on\n1,\u22120.25,007,"dim, then\n'
    'say ""hi"""\n2,1.2e3,1.0,stop\n',
    "objects.jsonl": '{"text": "turn on", "label": "NA", "x": 1.5, "more": {"a": []}}\n\n'
    '{"x": "-0.25", "Label": "007", "text": "dim, then\\nsay \\"hi\\""}\n'
    '{"text": "stop", "label": 1.0, "x": 1200}',
}


def save(folder, content, name="data.csv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path, **options):
    return read_table(path, text=["text", "label"], numbers=["x"], **options)


def rows_of(table):
    numbers = [column.tolist() for column in table.numbers.values()]
    return list(zip(*table.text.values(), *numbers, strict=True))


@pytest.fixture(params=[7, lines.BLOCK_CHARACTERS])
def any_block_size(request, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_CHARACTERS", request.param)


@pytest.mark.parametrize("name", SAVED)
def test_file_as_people_save_it_gives_the_clean_result(tmp_path, name, any_block_size):
    path = save(tmp_path, SAVED[name], name)
    table = read(path)
    assert (rows_of(table), table.skipped) == (ROWS, {})
    kinds = {name.lower(): kind for name, kind in column_kinds(path).items()}
    assert (kinds.keys(), kinds["text"], kinds["x"]) == ({"text", "label", "x"}, "text", "number")


BAD_ROWS = {
    b"a,b,high": 'column "x" holds "high", not a number',
    b"a,b,1_000": "not a number",
    b"a,b,inf": "not a number",
    b"a,b,1e39": "too large",
    b'a,b,"1,234"': "ambiguous. Write 1.234 for a fraction, or 1234 for thousands",
    b"a,b": "2 cells where the header has 3",
    b"a,b,1,5": "4 cells where the header has 3",
    b'"a,b,1': "a quote opens here",
    b'"a" b,c,1': "text follows a closing quote",
    b"caf\xe9,b,1": "Save the file as UTF-8",
    b"\0\0\0a,b,1": "zero bytes",
}


@pytest.mark.parametrize("row", BAD_ROWS)
def test_bad_row_is_named_or_on_a_device_counted_and_costs_only_itself(
    tmp_path, row, any_block_size
):
    path = save(tmp_path, CLEAN.encode().replace(b'\n"dim', b"\n" + row + b'\n"dim'))
    with pytest.raises(EdgeflError, match=f"data.csv, line 3: .*{BAD_ROWS[row]}"):
        read(path)
    table = read(path, growing=True)
    assert (rows_of(table), sum(table.skipped.values()), table.gaps) == (ROWS, 1, [1])
    assert [table.place(row) for row in range(3)] == [f"{path}, line {n}" for n in (2, 4, 6)]


def test_two_stray_quotes_do_not_swallow_the_rows_between_them(tmp_path):
    path = save(tmp_path, 'text,label\n"start,on\nhalt,off\ncut 5",on\n')
    with pytest.raises(EdgeflError, match=r"line 2: .*joins 3 rows"):
        read_table(path, text=["text", "label"])


def test_quotes_in_unquoted_tab_separated_text_are_kept(tmp_path):
    path = save(tmp_path, 'text\tlabel\n"so it begins\ta\n"No" he said\tb\n', "data.tsv")
    assert list(read_table(path, text=["text"]).text["text"]) == ['"so it begins', '"No" he said']


def test_single_column_keeps_its_commas(tmp_path):
    path = save(tmp_path, 'text\nyes, please\n"no, thanks"\ntext\n')
    assert list(read_table(path, text=["text"]).text["text"]) == [
        "yes, please",
        "no, thanks",
        "text",
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "text,lable,x\na,b,1\n", 'no column "label".*Did you mean "lable"'),
        ("a.csv", "text,label,x,x\na,b,1,2\n", 'columns 3 and 4 are both named "x"'),
        ("a.csv", "1,2,a\n3,4,b\n", "line 1: this is data, not a header"),
        ("a.csv", "text;label;x\na;b;1.234\n", "line 2: .*ambiguous"),
        ("a.csv", CLEAN.encode("utf-16"), "Save the file as UTF-8"),
        ("a.csv", "text,label,x\n" + "a" * (17 << 20), "line 2: .*over 16,777,216 characters"),
        ("a.csv", "text,label,x" + ",c" * 20_000 + "\n", "over 16,384 columns"),
        ("a.xlsx", "PK", "save it as CSV"),
        ("a.json", '[{"text": "a"}]', "JSON array"),
        ("a.jsonl", '{"text": ' + "[" * 100_000, "nests too deeply"),
        ("a.jsonl", '{"text": "a", "label": 1, "x": 1, "x": 2}', '"x" appears twice'),
        ("a.jsonl", '{"text": ["a"], "label": 1, "x": 1}', "holds a list"),
        ("a.jsonl", '{"text": "\\ud800", "label": 1, "x": 1}', "not UTF-8"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_file_that_cannot_be_read_names_the_cause(tmp_path, name, content, cause):
    with pytest.raises(EdgeflError, match=f"{name}.*{cause}"):
        read(save(tmp_path, content, name))


@pytest.mark.parametrize("name", ["clean.csv", "crlf.csv", "semicolons.csv", "objects.jsonl"])
def test_growing_file_gives_only_whole_rows_wherever_it_is_cut(tmp_path, name):
    content = (SAVED[name].replace("stop", "стоп") + "\n").encode()
    whole = rows_of(read(save(tmp_path, content, name)))
    counts = []
    for length in range(len(content) + 1):
        table = read(save(tmp_path, content[:length], name), growing=True)
        assert rows_of(table) == whole[: table.rows]
        assert table.skipped in ({}, {"half-written last line": 1})
        counts.append(table.rows)
    assert counts == sorted(counts) and counts[-1] == 3


def test_growing_file_that_is_mostly_bad_is_an_error(tmp_path):
    path = save(tmp_path, CLEAN + "a,b,c\n" * 20)
    with pytest.raises(EdgeflError, match=r"line 6: .*Of 23 rows, 20 cannot be read"):
        read(path, growing=True)


def test_empty_cells_are_kept_and_optional_columns_may_be_missing(tmp_path):
    path = save(tmp_path, "text,x\n,1\na,\nb,NaN\n")
    table = read(path, optional=["label"])
    assert {name: list(column) for name, column in table.text.items()} == {"text": ["", "a", "b"]}
    np.testing.assert_array_equal(table.numbers["x"], [1, np.nan, np.nan])


def test_folder_is_read_in_the_order_of_its_names_without_the_clutter(tmp_path):
    save(tmp_path, SEMICOLONS, "day-10.csv")
    save(tmp_path, json.dumps({"x": 7, "label": True, "text": "first"}), "day-2.jsonl")
    for clutter in ("notes.txt", "._day-2.csv", "photo.png"):
        save(tmp_path, "Logged in the shed.\n", clutter)
    save(tmp_path, "", "day-11.csv")
    table = read(tmp_path)
    assert rows_of(table) == [("first", "true", 7.0), *ROWS]
    assert table.gaps == [1]
    assert table.place(3) == f"{tmp_path / 'day-10.csv'}, line 5"


def test_loggers_txt_file_is_a_table_from_its_first_row(tmp_path):
    path = save(tmp_path, "# x, y, label\n1, 2, on\n3, ", "DATALOG.TXT")
    table = read_table(path, text=["label"], numbers=["x"], growing=True)
    assert rows_of(table) == [("on", 1)]


def test_plain_text_is_a_row_a_line_as_written(tmp_path):
    verse = ["Rain, rain", "", '  "go away, now', "come again, soon"]
    path = save(tmp_path, "\r\n".join(verse), "verse.txt")
    assert is_plain_text(path) and list(read_table(path, text=["text"]).text["text"]) == verse


def test_sensor_log_is_read_in_less_memory_than_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_CHARACTERS", 8192)
    rows = (f"recording-{row // 100},walking,0.1234,-1.5678,{row}\n" for row in range(60_000))
    path = save(tmp_path, "recording,label,x,y,z\n" + "".join(rows))
    tracemalloc.start()
    table = read_table(path, text=["recording", "label"], numbers=["x", "y", "z"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size
    assert (table.text["recording"][-1], table.numbers["z"][-1]) == ("recording-599", 59_999)


seeded = settings(derandomize=True, deadline=None, max_examples=120, database=None)
cells = st.text("ab é,;\t|\"'\n\u2028#{", max_size=8).map(str.strip)


@seeded
@given(
    rows=st.lists(st.tuples(cells, cells, st.floats(-1e6, 1e6, width=32)), min_size=1, max_size=8),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    mark=st.sampled_from(".,"),
)
def test_whatever_a_csv_writer_saves_comes_back(tmp_path_factory, rows, delimiter, quoting, mark):
    saved = io.StringIO()
    writer = csv.writer(saved, delimiter=delimiter, quoting=quoting)
    writer.writerow(["text", "label", "x"])
    writer.writerows((text, label, f"{x:.9e}".replace(".", mark)) for text, label, x in rows)
    assert rows_of(read(save(tmp_path_factory.getbasetemp(), saved.getvalue()))) == rows


@seeded
@given(name=st.sampled_from(list(SAVED)), place=st.floats(0, 1), junk=st.binary(max_size=6))
def test_damaged_file_is_read_or_refused_and_never_crashes(tmp_path_factory, name, place, junk):
    content = SAVED[name].encode()
    cut = int(place * len(content))
    path = save(tmp_path_factory.getbasetemp(), content[:cut] + junk + content[cut + 1 :], name)
    try:
        table = read(path, growing=True)
        assert len(rows_of(table)) == table.rows and column_kinds(path)
    except EdgeflError as error:
        assert name in str(error)
