"""Rows that arrive one by one get the answers that a file of them gets."""

import contextlib
import functools
import io
import json
import os
import random
import subprocess

import pytest

from edgefl.simulation.fleet import EDGEFL
from edgefl_models import Predictor
from edgefl_models.data import Columns, partition
from edgefl_models.data.lines import BadRow
from edgefl_models.data.table import STREAM_KEY
from edgefl_models.errors import EdgeflError
from edgefl_models.serving.kept import with_kept
from edgefl_models.serving.streams.payloads import PayloadReader
from edgefl_models.serving.streams.pipe import answer_pipe
from edgefl_models.serving.streams.stream import Row, Stream
from sensors import READINGS, make_bundles, readings, save

JOBS = {
    "anomaly": {"task": "anomaly", "fill": 2},
    "forecast": {"task": "forecast", "horizon": 2},
    "life": {"task": "regress", "target": "life", "inputs": (*READINGS, "mode"), "group": "pump"},
    "rows": {"task": "regress", "target": "life", "window": None, "time": None},
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    @functools.cache
    def made(name):
        return make_bundles(tmp_path_factory.mktemp(name), **JOBS[name])[0]

    return made


def untidy(seed, count=120):
    """With short and long gaps, repeats and empty cells."""
    draw, rows = random.Random(seed), []
    for row in readings(count, seed):
        if row["life"] % 50 not in range(20, 27) and draw.random() > 0.1:
            rows.append(row | ({"flow": None} if draw.random() < 0.1 else {}))
            rows += [row] * (draw.random() < 0.05)
    return rows


def live(stream, rows, source="a"):
    taken = [Row(source, {k: "" if v is None else str(v) for k, v in r.items()}) for r in rows]
    stream.take(taken)
    return taken


def streaming(predictor):
    (stream := Stream()).use(predictor.task, predictor)
    return stream


def piped(predictor, content, **options):
    warnings, answers = [], []
    try:
        answers += answer_pipe(predictor, io.BytesIO(content), warnings.append, **options)
    except EdgeflError as error:
        warnings.append(f"Error: {error}")
    return answers, warnings


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("job", "stride"),
    [("anomaly", None), ("forecast", None), ("life", None), ("life", 3), ("rows", None)],
)
def test_interleaved_series_get_the_answers_of_their_files(bundle, tmp_path, job, stride, seed):
    predictor, draw = Predictor(bundle(job), threads=1, stride=stride), random.Random(seed)
    stream, logs = streaming(predictor), {name: untidy(f"{seed}{name}") for name in "ab"}
    taken, waiting = {"a": [], "b": []}, {name: list(rows) for name, rows in logs.items()}
    while any(waiting.values()):
        name, count = draw.choice("ab"), draw.randint(1, 9)
        taken[name] += live(stream, waiting[name][:count], name)
        del waiting[name][:count]
    for name, rows in logs.items():
        repeats = {row.number for row in taken[name] if row.problem}
        filed = predictor.predict_file(save(tmp_path / "log.csv", rows))
        expected = [a for a in filed if a.get("row") not in repeats and a["prediction"] is not None]
        answers = [r.answer for r in taken[name] if r.answer and r.answer["prediction"] is not None]
        assert answers == expected and len({json.dumps(a | {"row": 0}) for a in answers}) > 5
        assert {row.problem.cause for row in taken[name] if row.problem} <= {"repeated time"}


def test_late_row_takes_its_place_in_later_windows(bundle, tmp_path):
    predictor, rows = Predictor(bundle("forecast"), threads=1), readings(16)
    taken = live(streaming(predictor), [*rows[:10], rows[11], rows[10], *rows[12:]])
    assert (taken[11].answer, taken[11].problem.cause) == (None, "time out of order")
    assert [row.answer for row in taken[12:]] == predictor.predict(rows)[-4:]


def test_series_slower_than_the_sample_gets_windows_after_three_steps(bundle):
    predictor, rows = Predictor(bundle("forecast"), threads=1), readings(200)[::10]
    answers = [row.answer for row in live(streaming(predictor), rows) if row.answer]
    assert [answer["row"] for answer in answers] == [*range(10, 20)]
    assert answers == [answer for answer in predictor.predict(rows) if answer["prediction"]]


def test_times_given_in_python_count_in_an_index_and_must_be_times(bundle):
    predictor, rows = Predictor(bundle("forecast"), threads=1), readings(9) + readings(9, first=50)
    frame = pytest.importorskip("pandas").DataFrame(rows).set_index("time")
    assert predictor.predict(frame) == predictor.predict(rows)
    with pytest.raises(EdgeflError, match='Row 1: column "time" holds "soon"'):
        predictor.predict([row | {"time": "soon"} for row in rows])


def test_clock_that_restarts_begins_a_new_window(bundle):
    predictor, rows = Predictor(bundle("forecast"), threads=1), readings(20)
    answers = [
        row.answer and row.answer["prediction"] for row in live(streaming(predictor), rows * 2)
    ]
    assert answers[:20] == answers[20:] and answers.count(None) == 2 * 7


def test_silence_ends_the_window_of_rows_without_times(bundle):
    stream = streaming(Predictor(bundle("forecast"), threads=1))
    rows = [Row("a", {"flow": "30", "amps": "4"}, arrived) for arrived in [*range(1, 10), 40, 900]]
    stream.take(rows)
    assert [bool(row.answer) for row in rows[-4:]] == [True, True, True, False]


def test_rows_that_come_in_lists_minutes_apart_share_their_windows(bundle):
    stream = streaming(Predictor(bundle("forecast"), threads=1))
    rows = [Row("a", {"flow": "30", "amps": "4"}, 300 * (1 + n // 5)) for n in range(20)]
    stream.take(rows)
    assert [bool(row.answer) for row in rows] == [False] * 7 + [True] * 13


def test_long_list_is_answered_before_all_of_it_is_in_memory(bundle):
    rows = (Row("a", {"flow": "30", "amps": "4"}) for _ in range(5000))
    assert next(streaming(Predictor(bundle("anomaly"), threads=1)).taking(rows)).answer
    assert len(list(rows)) > 4800


def test_fault_that_lasts_across_a_gap_is_never_saved_as_normal(bundle):
    rows = [*readings(20), *readings(10, first=100)]
    for row in rows[12:]:
        row["amps"] += 20
    taken = live(streaming(Predictor(bundle("anomaly"), threads=1)), rows)
    assert taken[19].answer["prediction"] and not taken[20].answer["prediction"]
    assert taken[0].run and not any(row.run for row in taken[15:])


def test_groups_of_one_name_on_two_topics_are_saved_apart(bundle):
    stream = streaming(Predictor(bundle("life"), threads=1))
    rows = [row | {"pump": "1"} for row in readings(3)]
    first, second = ({row.run for row in live(stream, rows, topic)} for topic in "ab")
    assert len(first) == len(second) == 1 and first != second


def test_simulation_keeps_saved_streams_apart(bundle, tmp_path):
    logs = {"a": readings(100, 1), "b": readings(100, 2)}
    rows = [logs[name][n] | {STREAM_KEY: f"{name}\n"} for n in range(100) for name in logs]
    (saved := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = Predictor(bundle("forecast"), threads=1).task
    (share,) = partition(saved, task.spec.data, "iid", 1, tmp_path / "shares", 0)
    assert len(task.examples(task.read(share.path))) == 2 * (100 - task.span + 1)


def test_parts_of_a_row_that_wait_for_the_others_are_small():
    reader = PayloadReader(Columns(numbers=READINGS), ["note"])
    with pytest.raises(BadRow, match="1,024 characters"):
        reader.rows("p/flow", json.dumps({"value": 1, "note": "x" * 2000}).encode(), 0)


def test_flood_of_topics_is_bounded_and_spares_a_running_series(bundle):
    stream = streaming(Predictor(bundle("forecast"), threads=1))
    stream.series.limit, rows = 50, readings(9)
    live(stream, rows[:8])
    for number in range(500):
        live(stream, rows[:1], f"junk/{number}")
    assert len(stream.series) == 50 and live(stream, rows[8:])[0].answer
    assert live(stream, rows, "newcomer")[-1].answer


def read(payload, inputs=("ENERGY.Power", "temperature"), topic="t"):
    reader = PayloadReader(Columns(numbers=inputs, time="time"), ())
    return [cells for _, cells in reader.rows(topic, payload.encode(), 0)]


@pytest.mark.parametrize(
    ("payload", "inputs", "rows"),
    [
        (
            '{"Time":"2024-03-01T00:00:00","ENERGY":{"Power":9},"DS18B20":{"Temperature":2.5}}',
            ("ENERGY.Power", "temperature"),
            [{"time": "2024-03-01T00:00:00", "ENERGY.Power": "9", "temperature": "2.5"}],
        ),
        ('{"ENERGY":{"Power":[7,8]}}', ("ENERGY.Power.1",), [{"ENERGY.Power.1": "8"}]),
        (
            '{"contact":true,"humidity":null,"update":{"state":"idle"},"action":[]}',
            ("contact", "humidity"),
            [{"contact": "true", "humidity": ""}],
        ),
        ('[{"x":1},{"x":2}]', ("x",), [{"x": "1"}, {"x": "2"}]),
        ("21.5\r\n", ("x",), [{"x": "21.5"}]),
        ('"21.5"', ("x",), [{"x": "21.5"}]),
        ('{"value":21.5,"time":7}', ("x",), [{"x": "21.5", "time": "7"}]),
    ],
    ids=["tasmota", "tasmota-channels", "zigbee2mqtt", "list", "bare", "quoted", "value"],
)
def test_payload_gives_the_jobs_columns(payload, inputs, rows):
    assert read(payload, inputs) == rows


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        ("Online", "no reading"),
        ('{"state":"online"}', "no reading"),
        ('{"temperature":3}', "missing input"),
        ('{"ENERGY":{"Power":1},"a":{"temperature":1},"b":{"temperature":2}}', "repeated key"),
        ('{"temperature":', "not a JSON object"),
        ("[" * 100_000, "not a JSON object"),
        (" " * 300_000, "payload too large"),
        ('{"prediction":true,"topic":"t","temperature":1,"ENERGY.Power":1}', "an answer"),
    ],
    ids=lambda value: value[:14],
)
def test_payload_that_is_no_row_is_named(payload, cause):
    with pytest.raises(BadRow) as raised:
        read(payload)
    assert raised.value.cause == cause


@pytest.mark.parametrize("job", ["anomaly", "life"])
def test_no_payload_costs_more_than_its_own_rows(bundle, job):
    draw, stream = random.Random(0), streaming(Predictor(bundle(job), threads=1))
    reader, answers = PayloadReader(stream.columns, ()), 0
    odd = ['"\\ud800"', '"\\u0000"', "1e308", "-1e308", "3e38", "NaN", "null", "[]", "{}", "true"]
    odd += ['"²"', '"31.02.2024"', '"1_0"', '"9999-12-31 24:00"', "0", '""', "1" * 5000]
    for row in readings(600):
        cells = {
            k: draw.choice(odd) if draw.random() < 0.1 else json.dumps(v) for k, v in row.items()
        }
        whole = "{" + ",".join(f'"{key}":{cell}' for key, cell in cells.items()) + "}"
        payloads = [("p", whole), ("p", whole[: draw.randrange(60)])]
        for topic, payload in [*payloads, *((f"q/{key}", cell) for key, cell in cells.items())]:
            with contextlib.suppress(BadRow):
                rows = [Row(*each) for each in reader.rows(topic, payload.encode(), 0)]
                stream.take(rows)
                answers += sum(bool(each.answer) for each in rows)
    assert answers > 30


def test_bare_numbers_on_a_topic_each_make_a_row_also_after_one_is_lost():
    reader, rows = PayloadReader(Columns(numbers=READINGS), ()), []
    for second in range(0, 50, 10):
        for name in READINGS[second == 20 :]:
            rows += reader.rows(f"plant/p1/{name}", str(second).encode(), second)
    assert rows == [("plant/p1", dict.fromkeys(READINGS, str(s))) for s in (0, 10, 30, 40)]


@pytest.mark.parametrize("job", ["anomaly", "life", "rows"])
@pytest.mark.parametrize("kind", ["csv", "german", "jsonl"])
def test_pipe_answers_as_the_file_does(bundle, tmp_path, job, kind):
    rows = [row | {"pump": f"p{n // 20}"} for n, row in enumerate(readings(40))]
    predictor, path = Predictor(bundle(job), threads=1), save(tmp_path / "log.csv", rows)
    content = {
        "csv": path.read_bytes(),
        "german": b"\xef\xbb\xbfLog\r\n"
        + path.read_bytes().translate(bytes.maketrans(b",.", b";,")),
        "jsonl": "\n".join(map(json.dumps, rows)).encode(),
    }
    assert piped(predictor, content[kind]) == (list(predictor.predict_file(path)), [])


@pytest.mark.parametrize(("job", "rows"), [("life", [7, 15]), ("rows", range(16))])
def test_kept_column_is_that_of_the_answered_row(bundle, tmp_path, job, rows):
    predictor, path = Predictor(bundle(job), threads=1), save(tmp_path / "a.csv", readings(16))
    answers = list(with_kept(predictor.predict_file(path), path, predictor.task, ["life"]))
    assert [answer["life"] for answer in answers] == [str(16 - row) for row in rows]
    assert piped(predictor, path.read_bytes(), keep=["life"]) == (answers, [])


def test_bad_line_in_a_pipe_costs_only_itself_and_fails_at_the_end(bundle):
    predictor = Predictor(bundle("rows"), threads=1)
    answers, warnings = piped(predictor, b"flow,amps\n30,4\n12 kg,4\n31\n32,4\n", keep=["flow"])
    assert [answer.get("flow") for answer in answers] == ["30", None, None, "32"]
    assert answers[3]["prediction"] == predictor.predict([{"flow": 32, "amps": 4}])[0]["prediction"]
    assert 'standard input, line 3: column "flow" holds "12 kg"' in warnings[0]
    assert "line 4: the row has 1 cell" in warnings[1] and "Error" in warnings[2]
    assert 'no header with the columns "flow", "amps"' in piped(predictor, b"a,b\n1,2\n")[1][0]


def test_command_answers_each_line_before_the_next_is_written(bundle):
    command = [*EDGEFL, "predict", str(bundle("anomaly")), "-", "--json", "--keep", "time"]
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment}
    with subprocess.Popen(command, text=True, bufsize=1, **pipes) as process:
        print("time,flow,amps", file=process.stdin)
        for row in range(3):
            print(f"{row}0,30,4", file=process.stdin)
            answer = json.loads(process.stdout.readline())
            assert (answer["row"], answer["time"]) == (row, f"{row}0")
    assert process.returncode == 0
