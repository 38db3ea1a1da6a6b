import pytest

from edgefl_models.data import guess_data
from edgefl_models.errors import EdgeflError
from edgefl_models.settings import DataSettings


def table(folder, header, row, rows=60):
    path = folder / "data.csv"
    lines = (row.format(n=n, few=n % 3, any=n * n % 59, run=n // 300) for n in range(rows))
    path.write_text("\n".join([header, *lines, ""]))
    return path


@pytest.mark.parametrize(
    ("header", "row", "expected"),
    [
        ("text,label,domain", "say {n},l{few},home", ("classify", ("text",), "label")),
        ("Mood,Review", "m{few},it was {n} times fine", ("classify", ("Review",), "Mood")),
        ("id,a,b,species", "{n},{n}.5,{any},s{few}", ("classify", ("a", "b"), "species")),
        ("x,y,z,kind", "{any},{any},{any},{few}", ("classify", ("x", "y", "z"), "kind")),
        ("x,y,side", "{any},{n}.5,s{few}", ("classify", ("x", "y"), "side")),
        ("x,y", "{n},{n}.5", ("regress", ("x",), "y")),
        ("rooms,area,price", "{few},{any},{n}999.5", ("regress", ("rooms", "area"), "price")),
        ("a,code", "{n}.5,00{any}", ("classify", ("a",), "code")),
        ("text_pair,text,score", "a {n},b {n},{n}.5", ("regress", ("text", "text_pair"), "score")),
        ("de,en", "ich bin {n},it is me {n}", ("seq2seq", ("de",), "en")),
        ("context,question,answer", "c {n},q,c", ("span-qa", ("question", "context"), "answer")),
        ("id,story", "{n},once upon {n}", ("causal-lm", ("story",), None)),
    ],
)
def test_task_inputs_and_target_follow_from_the_file(tmp_path, header, row, expected):
    data = guess_data(table(tmp_path, header, row), DataSettings())
    assert (data.task, data.inputs, data.target, data.window) == (*expected, None)


@pytest.mark.parametrize(
    "above", ["Intents", "Export,March\n", "Device,pi\nFirmware,v2\n", "Saved at 9:30, by Ada"]
)
def test_title_is_not_taken_for_the_header(tmp_path, above):
    path = table(tmp_path, f"{above}\nutterance,goal", "say {n} times,l{few}")
    data = guess_data(path, DataSettings())
    assert (data.inputs, data.target) == (("utterance",), "goal")


def test_file_without_a_header_is_refused(tmp_path):
    with pytest.raises(EdgeflError, match="line 1: this is data, not a header"):
        guess_data(table(tmp_path, "hello,l0", "say {n},l{few}"), DataSettings())


def test_long_recordings_of_numbers_become_windows(tmp_path):
    path = table(tmp_path, "time,recording,label,acc", "{n},r{run},l{run},0.{n}", rows=900)
    data = guess_data(path, DataSettings())
    assert (data.inputs, data.window, data.group) == (("acc",), 128, "recording")


def test_what_the_job_says_is_kept_as_spelled(tmp_path):
    path = table(tmp_path, "A,B,Label", "{n},{few},{few}")
    data = guess_data(path, DataSettings(task="regress", target="b", inputs=("a",)))
    assert (data.task, data.inputs, data.target) == ("regress", ("a",), "b")


@pytest.mark.parametrize(
    ("header", "row", "cause"),
    [("a", "{n}", "Set data.target"), ("a,b,label", "{n},{n},", '"label" is empty')],
)
def test_file_with_no_target_says_so(tmp_path, header, row, cause):
    with pytest.raises(EdgeflError, match=cause):
        guess_data(table(tmp_path, header, row), DataSettings())


def test_plain_text_teaches_a_language_model_and_nothing_else(tmp_path):
    path = tmp_path / "tale.txt"
    path.write_text("Once upon a time, there was a board.\n")
    assert guess_data(path, DataSettings()).task == "causal-lm"
    with pytest.raises(EdgeflError, match="plain text"):
        guess_data(path, DataSettings(task="classify"))
