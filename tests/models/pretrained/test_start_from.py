import pytest

from edgefl_models.errors import EdgeflError
from edgefl_models.kit_building import build_kit
from edgefl_models.settings import TrainSettings


@pytest.fixture
def classifier_after(data_of, make_bundle, tmp_path):
    def build(earlier, **train):
        data, sample = data_of("classify")
        bundle = make_bundle(earlier, earlier.initial_weights(1))
        model, settings = earlier.blueprint.model, TrainSettings(**train)
        return build_kit(tmp_path, data, model, settings, sample=sample, seed=0, start_from=bundle)

    return build


@pytest.mark.parametrize("train", [{"only": "head"}, {"lora_rank": 0}])
def test_job_that_would_drop_the_earlier_adapters_is_refused(kit_of, classifier_after, train):
    with pytest.raises(EdgeflError, match="keep nothing that it learned"):
        classifier_after(kit_of("bert", "classify"), **train)


def test_classifier_frames_its_text_alike_after_a_language_model(kit_of, classifier_after):
    earlier = kit_of("gpt2", "causal-lm")
    kit = classifier_after(earlier)
    tokens = kit.blueprint.tokens
    first, _, last = kit.task.encoder.encode("w1").ids
    assert (first, last) == (tokens.start, tokens.end)
    for name, tensor in earlier.initial_weights(1).items():
        assert (kit.initial_weights(0)[name] == tensor).all()
