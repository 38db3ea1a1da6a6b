import pytest

from edgefl_models import Predictor
from edgefl_models.errors import EdgeflError
from edgefl_models.package import load_examples
from edgefl_models.settings import DataSettings, TrainSettings
from edgefl_models.training.trainer import Trainer
from media_files import publish, write_plates

ANOMALY = DataSettings(task="anomaly")


def test_normal_pictures_alone_teach_it_to_find_a_stain(tmp_path, make_package, make_bundle):
    publish(tmp_path / "model", "vit")
    train, test = write_plates(tmp_path / "train", 100, 30), write_plates(tmp_path / "test", 40, 10)
    settings = TrainSettings(batch=16, steps=20)
    package = make_package(train, ANOMALY, train=settings, name=f"hf:{tmp_path / 'model'}")
    assert all(name.startswith("head.") for name in package.shapes)
    examples = load_examples(package, train, growing=True)
    assert (len(examples), examples.skipped) == (100, {"marked as a fault": 30})

    trainer, weights = Trainer(package), package.initial_weights(0)
    for number in range(8):
        weights = trainer.train(weights, examples, seed=number, progress=number / 8).weights
    predictor = Predictor(make_bundle(package, weights), threads=1)
    score = predictor.score_file(test)
    assert (score.metric, score.value, score.others["recall"]) == ("auc", 1, 1)
    assert score.others["false_alarm_rate"] <= 0.1
    for answer in predictor.predict_file(test / "stain"):
        assert answer["prediction"] is True and answer["place"] == pytest.approx([5 / 6, 1 / 6])
    assert predictor.score_file(test / "good").metric == "loss"


def test_a_model_from_scratch_is_refused_with_the_remedy(tmp_path, make_package):
    with pytest.raises(EdgeflError, match="needs a frozen pretrained encoder"):
        make_package(write_plates(tmp_path, 3, 0), ANOMALY)
