import numpy as np
import pytest

from edgefl_models.errors import EdgeflError
from edgefl_models.serving.sessions import Sessions
from edgefl_models.spec import GRAPH_FILE
from edgefl_models.tasks.generation import empty_past, generate


def answer(toy, **row):
    return toy.predictor.predict([row])[0]["prediction"]


def test_labels_come_back_as_written(toy):
    assert answer(toy("rows"), a=1002, b=0.02, c=0) == "007"
    assert answer(toy("rows"), a="998", b=-0.02, c=0) == "NA"


def test_number_comes_back_in_its_own_unit(toy):
    assert answer(toy("regress"), a=1, b=0, c=0) == pytest.approx(540, abs=25)


def test_translation_is_written_without_its_reference(toy):
    assert answer(toy("seq2seq"), source="the green door today") == "Die Tür ist grün heute"


def test_text_is_continued(toy):
    assert answer(toy("causal-lm"), text="a red lamp is").startswith(" called Lampe rot\n")


def test_blank_is_filled(toy):
    filled = answer(toy("masked-lm"), text="a pump is [MASK] Pumpe here")
    assert filled == "a pump is called Pumpe here"


def test_answer_is_found_far_past_the_first_stretch(toy):
    context = "please now soon " * 40 + "Dark Blue again today"
    assert answer(toy("span-qa"), question="which colour", context=context) == "Dark Blue"


def test_sensor_file_gives_one_answer_for_each_window(toy):
    sensors = toy("windows")
    assert len(list(sensors.predictor.predict_file(sensors.test_file))) == 40 * (23 // 10)
    assert len(sensors.predictor.predict([{"x": 0, "y": 1}] * 10)) == 1
    with pytest.raises(EdgeflError, match="needs 10 readings"):
        sensors.predictor.predict([{"x": 0, "y": 1}] * 9)


def test_cache_gives_what_reading_everything_again_gives(toy):
    engine = Sessions(toy("causal-lm").bundle, threads=1)
    ids = np.array([[40, 90, 270], [261, 262, 263]])
    cached = generate(engine, GRAPH_FILE, {"ids": ids}, limit=8, ends=())
    for _ in range(8):
        logits = engine.run(GRAPH_FILE, {"ids": ids, **empty_past(engine, 2)})[0]
        ids = np.column_stack([ids, logits[:, -1].argmax(-1)])
    assert cached == ids[:, 3:].tolist()
