"""What the text tasks make of spaces, scripts, empty answers and keys that they do not use."""

import random

import pytest
from tokenizers import Tokenizer

from edgefl_models import Predictor
from edgefl_models.errors import EdgeflError
from edgefl_models.package import load_examples
from edgefl_models.settings import DataSettings
from edgefl_models.tasks.seq2seq import _bleu
from edgefl_models.training.trainer import Trainer


@pytest.mark.parametrize("space", ["\u00a0", "\u202f", "\u2009", "\u3000", "\u200b "])
def test_a_space_that_the_model_never_saw_changes_no_answer(space, toy):
    plain = "please start the lamp now"
    first, second = toy("text").predictor.predict(
        [{"text": plain}, {"text": plain.replace(" ", space)}]
    )
    assert first == second


def test_no_break_spaces_in_the_sample_are_plain_in_the_tokenizer_file(
    make_package, write_csv, tmp_path
):
    rows = [{"text": f"start\u00a0the\u00a0{each}", "label": each} for each in ["lamp", "fan"] * 9]
    package = make_package(write_csv(tmp_path / "rows.csv", rows), DataSettings(task="classify"))
    tokenizer = Tokenizer.from_file(str(package.folder / "tokenizer.json"))
    ids = tokenizer.encode("start the lamp").ids
    assert ids == tokenizer.encode(rows[0]["text"]).ids


def test_a_model_that_writes_no_break_spaces_keeps_them(make_package, write_csv, tmp_path):
    rows = [{"source": "really?", "target": "vraiment\u00a0?"}] * 9
    package = make_package(write_csv(tmp_path / "rows.csv", rows), DataSettings(task="seq2seq"))
    encoder = package.task.encoder
    assert encoder.decode(encoder.pieces("vraiment\u00a0?").ids).strip() == "vraiment\u00a0?"


@pytest.mark.parametrize(
    ("right", "near"),
    [
        ("请打开卧室的风扇", "请打开卧室的大门"),
        ("ファンをつけてください", "ドアをつけてください"),
        ("กรุณาเปิดพัดลม", "กรุณาเปิดประตู"),
        ("fan on", "fan off"),
        ("please switch on the fan", "please switch on the lamp"),
    ],
)
def test_right_answers_get_the_whole_bleu_in_any_script(right, near):
    assert _bleu([right] * 3, [right] * 3) == pytest.approx(100)
    assert 10 < _bleu([near] * 3, [right] * 3) < 90


@pytest.mark.parametrize("task", ["causal-lm", "masked-lm", "seq2seq", "span-qa"])
def test_labels_are_refused_by_a_task_without_any(task, make_package):
    with pytest.raises(EdgeflError, match=r"would ignore data\.labels"):
        make_package(None, DataSettings(task=task, labels=("a", "b")))


def question(draw, answered):
    place = draw.choice(["attic", "barn", "cellar"]) if answered else ""
    before, after = (" ".join(["and so on"] * draw.randint(0, 5)) for _ in range(2))
    middle = f"it is in the {place}" if answered else "it was sold"
    return {"question": "where", "context": f"{before} {middle} {after}", "answer": place}


def test_no_answer_is_learned_and_scored(make_package, make_bundle, write_csv, tmp_path):
    draw = random.Random(0)
    rows = [question(draw, index % 2) for index in range(120)]
    path = write_csv(tmp_path / "rows.csv", rows)
    package = make_package(path, DataSettings(task="span-qa", max_tokens=20))
    examples = load_examples(package, path)
    assert (len(examples), examples.skipped) == (120, {})

    first = package.initial_weights(0)
    weights, _ = Trainer(package).train(first, examples, seed=0, progress=0, steps=80)
    predictor = Predictor(make_bundle(package, weights))
    new = [question(draw, index % 2) for index in range(10)]
    answers = predictor.predict(new)
    assert [each["prediction"] for each in answers] == [row["answer"] for row in new]
    assert all(0.5 < each["confidence"] <= 1 for each in answers)
    wrong = [{**row, "answer": ""} for row in new]
    assert predictor.score_file(write_csv(tmp_path / "wrong.csv", wrong)).value == 0.5


def test_a_few_empty_answers_are_gaps(make_package, write_csv, tmp_path):
    draw = random.Random(0)
    path = write_csv(tmp_path / "rows.csv", [question(draw, index) for index in range(50)])
    package = make_package(path, DataSettings(task="span-qa"))
    assert not package.spec.features
    assert load_examples(package, path).skipped == {"empty cell": 1}
