"""Each column is used or left out for a reason, and a doubtful reading stops the job."""

import gzip
import json
import random
from datetime import datetime, timedelta

import numpy as np
import pytest

from edgefl_models.data import Columns, hold_out, profile_data, read_table
from edgefl_models.data.given_rows import table_of
from edgefl_models.errors import EdgeflError
from edgefl_models.settings import DataSettings

LABELS = "idle", "normal", "overload"
ROWS = 120


def lines(row, rows=ROWS):
    draw = random.Random(0)
    return [
        row.format(
            n=n,
            a=round(draw.gauss(20, 5), 2),
            b=round(draw.gauss(3, 1), 2),
            few=(few := draw.randrange(3)),
            label=LABELS[few],
            kind=draw.choice(["pump", "fan"]),
            time=datetime(2024, 3, 1) + timedelta(minutes=n),
            shuffled=n * 7 % rows,
            code=100 + (n % 24) ** 2,
            half=n // 2,
            odd=n % 2,
        )
        for n in range(rows)
    ]


@pytest.fixture
def save(tmp_path):
    def save(header, row, name="data.csv", changed=None):
        rows = dict(enumerate(lines(row))) | (changed or {})
        (tmp_path / name).write_text("\n".join([*filter(None, [header]), *rows.values(), ""]))
        return tmp_path / name

    return save


def profile(path, **settings):
    return profile_data(path, DataSettings(**settings))


@pytest.mark.parametrize(
    ("name", "cell", "reason"),
    [
        ("No", "{n}", "identifier"),
        ("seq", "{n}", "counts the rows"),
        ("sample", "{shuffled}", "counts the rows"),
        ("when", "10:{few}0", "times"),
        ("site", "7", "never varies"),
        ("notes", "", "empty"),
        ("code", "1{few}", "copy of the target"),
        ("name", "state {few}", "copy of the target"),
    ],
)
def test_column_that_teaches_nothing_is_left_out_with_its_reason(save, name, cell, reason):
    found = profile(save(f"{name},a,b,label", cell + ",{a},{b},{label}"))
    assert (found.data.inputs, found.data.target, found.warnings) == (("a", "b"), "label", [])
    assert [column.use for column in found.columns] == ["left out", "input", "input", "target"]
    assert reason in found.columns[0].reason and name in found.left_out()[0]


def test_column_that_varies_only_far_down_is_an_input(tmp_path):
    rows = (f"{n % 7}.5,{int(n > 1200) * n % 5},{LABELS[n % 3]}\n" for n in range(1500))
    (path := tmp_path / "data.csv").write_text("a,alarm,label\n" + "".join(rows))
    assert profile(path).data.inputs == ("a", "alarm")


def test_amount_is_an_input_whatever_its_name(save):
    path = save("cycle_time,uv_index,label", "{a},{b},{label}")
    assert profile(path).data.inputs == ("cycle_time", "uv_index")


@pytest.mark.parametrize("cell", ["{time}", "{time:%Y-%m-%dT%H:%M:%SZ}", "1700000{n:03}"])
def test_times_are_never_the_target(save, cell):
    found = profile(save("created,a,b,state", cell + ",{a},{b},{few}"))
    assert (found.data.inputs, found.data.target, found.time) == (("a", "b"), "state", "created")


def test_codes_of_faults_are_classes(save):
    assert profile(save("a,b,fault_code", "{a},{b},{code}")).data.task == "classify"


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("a,b,label", "{a},{b},{label}"),
        ("label,a,b", "{label},{a},{b};"),
        ('"a","b","label"', '"{n}",{a},{b},"{label}"'),
        ("a,b,label\nDeg C,A,\nAvg,Avg,Smp", "{a},{b},{label}"),
        ('"TOA5","Site","CR1000"\n"a","b","label"\n"Deg C","A",""', "{a},{b},{label}"),
        (
            "#group,false,false,true\n#datatype,double,double,string\n#default,,,\n,a,b,label",
            ",{a},{b},{label}",
        ),
    ],
    ids=["clean", "semicolon-ends-row", "row-names", "units", "campbell", "influx"],
)
def test_file_as_a_logger_writes_it_gives_the_clean_result(save, header, row):
    found = profile(path := save(header, row))
    assert (found.data.inputs, found.data.target, found.warnings) == (("a", "b"), "label", [])
    read = read_table(path, numbers=["b"]).numbers["b"]
    assert read.tolist() == np.array(lines("{b}"), np.float32).tolist()


def test_units_and_a_column_without_a_name_are_accounted_for(save):
    assert profile(save(",a,b,label\n,Deg C,A,", "{n},{a},{b},{label}")).left_out() == [
        'Left out, as it has no name: "column 1".',
        "Left out, as units: 1 row(s) below the header.",
    ]


def test_nested_keys_are_columns_in_files_and_in_python(save):
    path = save("", '{{"meter": {{"a": {a}, "on": {b}}}, "label": "{label}"}}', "data.jsonl")
    found = profile(path)
    assert (found.data.inputs, found.features) == (
        ("meter.a", "meter.on"),
        {"nested-columns": True},
    )
    rows = list(map(json.loads, path.read_text().splitlines()))
    given = table_of(rows, Columns(numbers=("meter.a",)), strip=True).numbers["meter.a"]
    assert given.tolist() == read_table(path, numbers=["meter.a"]).numbers["meter.a"].tolist()


def test_true_and_false_are_numbers_and_na_is_empty(tmp_path):
    (path := tmp_path / "data.csv").write_text("x,y\ntrue,1\nFALSE,1\nNA,1\n?,1\nn/a,1\n")
    assert str(read_table(path, numbers=["x"]).numbers["x"].tolist()) == "[1.0, 0.0, nan, nan, nan]"


@pytest.mark.parametrize("code", ["-9999", "-999.9", "65535", "NA"])
def test_code_for_a_missing_value_is_missing_and_counted(save, code):
    path = save("a,b,label", "{a},{b},{label}", changed={5: f"{code},3,idle", 9: f"20,{code},idle"})
    found = profile(path)
    assert "2 of 120 rows are left out" in found.warnings[-1]
    table = read_table(path, numbers=["a", "b"], missing=found.data.missing or ())
    assert np.flatnonzero(~table.filled(["a", "b"])).tolist() == [5, 9]


def test_nines_among_their_like_are_values(save):
    path = save("a,b,label", "{code},{b},{label}", changed={5: "999,3,idle"})
    assert profile(path).data.missing is None


@pytest.mark.parametrize(
    ("header", "row", "name", "cause"),
    [
        ("weight,a,label", "{b} kg,{a},{label}", "a.csv", '"weight" holds amounts with a unit'),
        ("machine,a,fault", "{kind},{a},{odd}", "a.csv", "Set data.target"),
        ("path,label", "img/{label}/{n}.tiff,{label}", "a.csv", "paths of files"),
        ("", '{{"text": ["a b {n}"], "label": "{label}"}}', "a.jsonl", '"text" holds lists'),
        ("Series;Time;Value", "s{odd};{half};{a}", "a.csv", "a row for each series and time"),
        ("Name;Time;Level", "s{odd};{half};{a}", "a.csv", "a row for each series and time"),
        ("a,b,result", "{a},{b},{code}", "a.csv", "codes or amounts"),
        ("a,b,label", "{a},1700000000.{shuffled},{label}", "a.csv", "32-bit float"),
        ("", "{n} {a} {b}  ", "a.txt", "table without column names"),
        ("n a b", "{n} {a} {b}", "a.txt", "spaces between its cells"),
        ("", "{a},{b},{label}", "a.txt", "this is data, not a header"),
        ("note\n" * 320 + "a,b,label", "{a},{b},{label}", "a.csv", "line 321: .*first 300 lines"),
    ],
    ids=lambda value: value[:16],
)
def test_file_that_could_be_misread_stops_the_job(save, header, row, name, cause):
    with pytest.raises(EdgeflError, match=f"{name}.*{cause}"):
        profile(save(header, row, name))


@pytest.mark.parametrize(
    ("row", "strays", "cause", "setting"),
    [
        ("{few}", ["-1"], r'data.missing = \["-1"\]', {"missing": ("-1",)}),
        ("{few}", ["-1"], r"data.missing = \[\]", {"missing": ()}),
        ("{few}", ["1.0"], 'both "1" and "1.0"', {"labels": ("0", "1", "1.0", "2")}),
        ("{label}", ["Idle"], 'both "Idle" and "idle"', {"labels": LABELS}),
        ("{label}", ["idle|normal", "normal|overload"], "several labels", {"labels": LABELS}),
    ],
)
def test_doubtful_label_stops_the_job_until_it_is_settled(save, row, strays, cause, setting):
    changed = {n: f"20,3,{label}" for n, label in enumerate(strays, 3)}
    path = save("a,b,label", "{a},{b}," + row, changed=changed)
    with pytest.raises(EdgeflError, match=cause):
        profile(path)
    assert profile(path, **setting).data.task == "classify"


def test_thousands_among_whole_numbers_are_no_fraction(save):
    with pytest.raises(EdgeflError, match=r"line 5: .*ambiguous"):
        profile(save("a;label", "{code};{label}", changed={3: "1,234;idle"}))


def test_folder_gives_its_rotated_and_packed_logs_and_names_the_rest(tmp_path):
    (tmp_path / "log.csv").write_text("x,label\n1,a\n")
    (tmp_path / "log.csv.1").write_text("x,label\n2,b\n")
    (tmp_path / "log.csv.2.gz").write_bytes(gzip.compress(b"x,label\n3,a\n"))
    (tmp_path / "more.json").write_text('{"x": 4, "label": "b"}\n')
    (tmp_path / "settings.json").write_text('{\n "rate": 50\n}\n')
    table = read_table(tmp_path, text=["label"], numbers=["x"], growing=True)
    assert table.numbers["x"].tolist() == [1, 2, 3, 4]
    assert table.skipped == {"file that is not read": 1}
    (warning,) = profile(tmp_path).warnings
    assert "settings.json" in warning


def test_archive_that_is_cut_short_is_named(tmp_path):
    (path := tmp_path / "log.csv.gz").write_bytes(gzip.compress(b"x,label\n3,a\n")[:-9])
    with pytest.raises(EdgeflError, match=r"log\.csv\.gz.*damaged"):
        read_table(path, numbers=["x"])


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%dT%H:%M:%S.%f+01:00",
        "%d.%m.%Y %H:%M",
        "%d/%m/%Y %H:%M",
        "%m/%d/%Y %I:%M:%S %p",
        "%d %b %Y %H:%M",
        "%B %d, %Y %H:%M",
    ],
)
def test_times_are_read_however_they_are_written(spelling):
    hours = [datetime(2024, 3, 1) + timedelta(hours=n) for n in range(60)]
    rows = [{"at": hour.strftime(spelling)} for hour in hours]
    times = table_of(rows, Columns(time="at"), strip=True).times
    first = 1709251200 - 3600 * ("+" in spelling)
    assert times.tolist() == [first + 3600 * n for n in range(60)]


def held_out(path, name):
    found = profile(path)
    parts = hold_out(
        path, found.data, path.parent / "out", 0, time=found.time, subject=found.subject
    )
    return [list(read_table(part, text=[name]).text[name]) for part in parts]


def test_log_is_held_out_by_time(save):
    train, test = held_out(save("time,a,b,label", "{shuffled},{a},{b},{label}"), "time")
    assert sorted(map(int, test)) == list(range(96, 120)) and len(train) == 96


def test_subject_is_on_one_side_only(save):
    train, test = held_out(save("user,a,b,label", "u{code},{a},{b},{label}"), "user")
    assert test and not set(train) & set(test)


def test_duplicate_rows_are_on_one_side_only(save):
    train, test = held_out(save("text,label", "say {half} times,l{odd}"), "text")
    assert test and not set(train) & set(test)


def test_notes_beside_the_data_draw_no_warning(tmp_path):
    (tmp_path / "log.csv").write_text(
        "x,label\n" + "".join(f"{n % 7},l{n % 2}\n" for n in range(40))
    )
    (tmp_path / "SOURCE.md").write_text("From the barn's logger.\n")
    assert profile_data(tmp_path, DataSettings()).warnings == []
