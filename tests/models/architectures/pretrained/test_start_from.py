import shutil

import pytest

from edgefl.job.file import load_job
from edgefl.training.packages import build_job_package
from edgefl_models.errors import EdgeflError
from edgefl_models.package_building import build_package
from edgefl_models.settings import ModelSettings, TrainSettings
from edgefl_models.weights import weights_sha256


@pytest.fixture
def classifier_after(data_of, make_bundle, tmp_path):
    def build(earlier, source=None, **train):
        data, sample = data_of("classify")
        bundle = make_bundle(earlier, earlier.initial_weights(1))
        model = ModelSettings(name=f"hf:{source}") if source else earlier.spec.model
        settings = TrainSettings(**train)
        return build_package(
            tmp_path, data, model, settings, sample=sample, seed=0, start_from=bundle
        )

    return build


@pytest.mark.parametrize("train", [{"only": "head"}, {"lora_rank": 0}])
def test_job_that_would_drop_the_earlier_adapters_is_refused(package_of, classifier_after, train):
    with pytest.raises(EdgeflError, match="keep nothing that it learned"):
        classifier_after(package_of("bert", "classify"), **train)


def test_base_is_known_by_its_weights_in_another_folder_and_other_bits(
    package_of, classifier_after, published, tmp_path_factory
):
    earlier = package_of("bert", "classify")
    moved = shutil.copytree(published("bert")[1], tmp_path_factory.mktemp("moved") / "bert")
    weights = classifier_after(earlier, moved, bits=4).initial_weights(0)
    assert weights_sha256(weights) == weights_sha256(earlier.initial_weights(1))


def test_adapters_do_not_start_a_job_on_another_base(package_of, classifier_after, published):
    with pytest.raises(EdgeflError, match="with other weights"):
        classifier_after(package_of("bert", "classify"), published("bare-bert")[1])


def test_classifier_frames_its_text_alike_after_a_language_model(package_of, classifier_after):
    earlier = package_of("gpt2", "causal-lm")
    package = classifier_after(earlier)
    tokens = package.spec.tokens
    first, _, last = package.task.encoder.encode("w1").ids
    assert (first, last) == (tokens.start, tokens.end)
    for name, tensor in earlier.initial_weights(1).items():
        assert (package.initial_weights(0)[name] == tensor).all()


@pytest.mark.parametrize(
    ("codec", "earlier_rank", "rank"), [("shared", None, 4), ("kmeans", None, 16), ("shared", 3, 3)]
)
def test_an_unstated_rank_is_the_earlier_models_or_suits_the_codec(
    package_of, published, data_of, make_bundle, tmp_path, codec, earlier_rank, rank
):
    given = [f"model.name=hf:{published('bert')[1]}", f"exchange.codec={codec}"]
    given += [
        "privacy.secure_sum=false",
        "data.task=classify",
        "data.inputs=text",
        "data.target=label",
    ]
    if earlier_rank:
        earlier = package_of("bert", "classify", lora_rank=earlier_rank)
        given.append(f"model.start_from={make_bundle(earlier, earlier.initial_weights(1))}")
    package = build_job_package(tmp_path / "new", load_job(None, given), data_of("classify")[1])
    assert package.spec.train.lora_rank == rank
