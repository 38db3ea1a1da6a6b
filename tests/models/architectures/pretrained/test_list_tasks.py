import json

import pytest

from edgefl_models import Predictor
from edgefl_models.package import load_examples
from edgefl_models.settings import DataSettings, TrainSettings
from edgefl_models.training.trainer import Trainer

ROWS = {
    "tag": lambda n: {"tokens": ["w9"] * n + [f"w{n}"], "tags": ["O"] * n + [f"B-{n}"]},
    "multi-label": lambda n: {"text": f"w9 w{n}", "labels": ["a", "b"][:n]},
    "chat": lambda n: {"prompt": f"w9 w{n}", "response": f"w{20 + n}"},
}


@pytest.mark.parametrize(
    ("name", "task"),
    [("roberta", "tag"), ("gpt2", "tag"), ("bert", "multi-label"), ("qwen3", "chat")],
)
def test_adapters_learn_it_and_the_bundle_answers(
    name, task, published, make_package, make_bundle, tmp_path
):
    rows, path = [ROWS[task](n) for n in range(3)], tmp_path / "rows.jsonl"
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows * 2))
    data, train = DataSettings(task=task), TrainSettings(lr=3e-3, steps=60)
    package = make_package(path, data, train=train, name=f"hf:{published(name)[1]}")
    examples = load_examples(package, path)
    weights, _ = Trainer(package).train(package.initial_weights(0), examples, seed=0, progress=0)
    answers = Predictor(make_bundle(package, weights), threads=1).predict(rows)
    assert [answer["prediction"] for answer in answers] == [[*row.values()][1] for row in rows]
