"""Built-in models are here too: a cut must change nothing, whatever the model."""

import numpy as np
import pytest
import torch

from edgefl.job.file import load_job
from edgefl.methods.split.model.cut import Cut, Placement
from edgefl.methods.split.model.joined import InProcessSplit
from edgefl.methods.split.model.relay import LocalStage, Relay
from edgefl.methods.split.model.side_package import write_side_package
from edgefl_models.bundle import write_bundle
from edgefl_models.errors import EdgeflError
from edgefl_models.examples import subset
from edgefl_models.package import load_examples
from edgefl_models.serving import Predictor
from edgefl_models.serving.sessions import Sessions
from edgefl_models.settings import DataSettings, TrainSettings
from edgefl_models.training.trainer import Trainer
from split_scene import SplitScene

CUTS = [
    Cut("head-body-tail", 1, 0),
    pytest.param(Cut("head-body-tail", 0, 1), marks=pytest.mark.slow),
    Cut("head-tail", 1),
    pytest.param(Cut("head-tail", 2), marks=pytest.mark.slow),
]
MODELS = [
    ("transformer", "masked-lm", 0),
    ("transformer", "span-qa", 0),
    ("moe", "causal-lm", 0),
    ("moe", "numbers", 0),
    ("bert", "masked-lm", 0),
    ("bert", "regress", 2),
    ("gpt2", "causal-lm", 0),
    ("llama", "causal-lm", 2),
    ("t5", "classify", 0),
]


@pytest.fixture(scope="module", params=MODELS, ids=lambda model: "-".join(map(str, model)))
def model(request, package_of, data_of, make_package, toy):
    """A package in float32, weights of which none is zero, and examples."""
    name, task, rank = request.param
    if task == "numbers":
        data, file = DataSettings(), toy("rows").train_file
    else:
        data, file = data_of(task)
    if name in ("transformer", "moe"):
        package = make_package(
            file, data, train=TrainSettings(bits=32, batch=8), name=name, layers=2
        )
    else:
        package = package_of(name, task, bits=32, lora_rank=rank)
    random = np.random.default_rng(0)
    weights = {
        name: tensor + random.normal(0, 0.02, tensor.shape).astype(np.float32)
        for name, tensor in package.initial_weights(0).items()
    }
    return package, weights, load_examples(package, file)


def gradients(*networks):
    total = {}
    for network in networks:
        for name, tensor in network.trainable().items():
            if tensor.grad is not None:
                total[name] = total.get(name, 0) + tensor.grad
    return total


@pytest.mark.parametrize("cut", CUTS, ids=str)
def test_a_cut_changes_neither_loss_nor_gradients_nor_score(model, cut):
    package, weights, examples = model
    whole, joined = Trainer(package), InProcessSplit(package, cut)
    whole.micro_batch = joined.trainer.micro_batch = 5
    joined.gateway.begin(weights, seed=0, progress=0)
    rounds = [each.begin_round(weights, examples, 0) for each in (whole, joined.trainer)]
    losses = [local.backward(next(local.batches)) for local in rounds]

    assert losses[1] == pytest.approx(losses[0], abs=1e-5)
    expected, found = gradients(whole.network), gradients(joined.device, joined.gateway.parts)
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        torch.testing.assert_close(found[name], gradient, atol=1e-5, rtol=0)
    scores = [each.evaluate(weights, subset(examples, 8)).value for each in (whole, joined)]
    assert scores[1] == pytest.approx(scores[0], abs=1e-5)


def test_each_side_builds_only_its_own_layers(package_of):
    joined = InProcessSplit(
        package_of("llama", "causal-lm", bits=32, lora_rank=2), Cut("head-body-tail", 1, 0)
    )
    on_device, on_gateway = (
        set(p.network.state_dict()) for p in (joined.device, joined.gateway.parts)
    )

    assert not any(".layers.1." in name for name in on_device)
    assert on_gateway and all(".layers.1." in name for name in on_gateway)


def test_tuning_the_device_leaves_the_body_as_it_was(package_of, data_of):
    package = package_of("bert", "regress", bits=32, lora_rank=2)
    first, examples = package.initial_weights(0), load_examples(package, data_of("regress")[1])

    def moved(tune):
        joined = InProcessSplit(package, Cut("head-body-tail", 1, 0, tune))
        trained = joined.train(first, examples, seed=0, progress=0, steps=2).weights
        return {name for name in first if np.abs(trained[name] - first[name]).max() > 0}

    assert moved("all") == set(first)
    assert moved("device") == {name for name in first if ".layers.1." not in name}


def test_a_cut_that_leaves_the_gateway_nothing_is_refused(package_of):
    with pytest.raises(EdgeflError, match="only 2 layer"):
        Placement(package_of("bert", "regress", bits=32, lora_rank=2), Cut("head-body-tail", 1, 1))


@pytest.mark.parametrize("cut", [Cut("head-body-tail", 1, 0), Cut("head-tail", 0)], ids=str)
def test_the_exported_parts_score_as_the_whole_model_does(model, cut, tmp_path):
    package, weights, examples = model
    placement, stages = Placement(package, cut), {}
    for side in ("device", "gateway"):
        own, bundle = (
            write_side_package(placement, side, tmp_path / side),
            tmp_path / f"{side}-bundle",
        )
        bundle.mkdir()
        write_bundle(own, {name: weights[name] for name in own.shapes}, bundle)
        sessions = Sessions(bundle, 1)
        stages |= {part: LocalStage(sessions, placement, part) for part in placement.parts(side)}
        assert np.isfinite(Predictor(bundle).probe()).all()

    score = package.task.evaluate(Relay(placement, stages), examples, 6, 3)
    whole = Trainer(package).evaluate(weights, examples, limit=6)
    assert score.value == pytest.approx(whole.value, abs=1e-4)
    with pytest.raises(EdgeflError, match="only a part"):
        Predictor(bundle).predict([dict.fromkeys(package.spec.inputs, "1")])


def test_a_device_is_sent_nothing_of_the_gateways_layers(package_of, tmp_path):
    package = package_of("llama", "causal-lm", bits=8, lora_rank=2)
    own = write_side_package(Placement(package, Cut()), "device", tmp_path / "kit")
    assert any(b"layers.1." in file.read_bytes() for file in package.folder.iterdir())
    assert not any(b"layers.1." in file.read_bytes() for file in own.folder.iterdir())


@pytest.mark.parametrize(
    ("settings", "train"),
    [
        ("split.shape=head-tail split.head_layers=0", {}),
        ("split.schedule=sequential split.traffic=kmeans", {"only": "head"}),
        ("split.schedule=sequential exchange.codec=none", {}),
        ("aggregate.rule=median", {}),
    ],
)
def test_a_round_moves_every_weight_even_if_one_side_has_none(package_of, data_of, settings, train):
    package = package_of("bert", "regress", bits=8, lora_rank=2, steps=2, **train)
    job = load_job(None, ["method=split", "round.min_devices=2", *settings.split()])
    scene = SplitScene(
        job, package, dict.fromkeys("ab", load_examples(package, data_of("regress")[1]))
    )
    first = scene.weights
    scene.play(1)
    assert all(np.abs(scene.weights[name] - first[name]).max() > 0 for name in package.shapes)
