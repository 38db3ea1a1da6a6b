"""What making a job learns from the sample's texts, and what it refuses."""

import pytest

from edgefl_models.errors import EdgeflError
from edgefl_models.settings import DataSettings

PAIRS = DataSettings(task="seq2seq", inputs=("text",), target="label")


@pytest.fixture
def job(make_package, write_csv, published, tmp_path):
    def make(texts, labels=("w1", "w2"), model=None, data=None, **settings):
        rows = [{"text": text, "label": labels[row % 2]} for row, text in enumerate(texts)]
        return make_package(
            write_csv(tmp_path / "rows.csv", rows),
            data or DataSettings(task="classify", **settings),
            name=f"hf:{published(model)[1]}" if model else "transformer",
        )

    return make


@pytest.mark.parametrize(("words", "limit"), [(5, 128), (127, 128), (128, 160), (300, 320)])
def test_the_limit_grows_to_hold_the_longest_text(words, limit, job, caplog):
    assert job(["on " * words] + ["on on"] * 9).spec.max_tokens == limit
    assert "Warning" not in caplog.text


def test_the_limit_holds_the_text_to_write(job):
    assert job(["on on"] * 4, labels=("on", "on " * 140), data=PAIRS).spec.max_tokens == 160


def test_rows_that_are_still_cut_are_counted(job, caplog):
    assert job(["on " * 600] + ["on on"] * 19).spec.max_tokens == 512
    assert "1 of 20 rows are cut at 512 tokens; the longest has 601" in caplog.text


@pytest.mark.parametrize(("long", "warned"), [(1, False), (10, True)])
def test_a_limit_that_the_job_sets_is_kept(long, warned, job, caplog):
    package = job(["on " * 200] * long + ["on on"] * (20 - long), max_tokens=128)
    assert package.spec.max_tokens == 128
    assert (f"{long} of 20 rows are cut" in caplog.text) == warned


def test_text_that_the_model_cannot_read_is_refused(job):
    with pytest.raises(EdgeflError, match='cannot read column "text": 75% of its tokens'):
        job(["w1 አሁን መብራት ዝጋ"] * 4, model="bare-bert")
    assert job(["w1 w2 w3 w4 w5 w6 ዝጋ"] * 4, model="bare-bert").spec.max_tokens == 128


def test_text_that_the_model_cannot_write_is_refused(job):
    with pytest.raises(EdgeflError, match=r"""write 2 of 4 texts in column "label".* '\{' '\}'"""):
        job(["w1"] * 4, labels=("w1 " * 9, "{ w1 w2 w3 w4 }"), model="t5", data=PAIRS)


@pytest.mark.parametrize("task", ["causal-lm", "masked-lm"])
def test_a_target_that_the_task_would_ignore_is_refused(task, job):
    with pytest.raises(EdgeflError, match=r"would ignore data\.target.*seq2seq"):
        job(["on on"] * 4, data=DataSettings(task=task, inputs=("text",), target="label"))
