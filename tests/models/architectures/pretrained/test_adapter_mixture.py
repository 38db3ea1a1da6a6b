import numpy as np
import pytest
import torch

from edgefl.methods.one_shot.model.centroids import feature_centroids
from edgefl.methods.one_shot.model.gates import centroid_gate
from edgefl.methods.one_shot.model.generators import ExpertEnsemble, generator_for
from edgefl.methods.one_shot.model.graph import mixture_graph
from edgefl.methods.one_shot.model.reference import TorchMixture
from edgefl_models.bundle import write_bundle
from edgefl_models.mixture_layout import Mixture, stacked, trunk_of
from edgefl_models.package import load_examples
from edgefl_models.serving.sessions import Sessions
from edgefl_models.spec import BASE_FILE, GRAPH_FILE, WEIGHTS_FILE
from edgefl_models.training.optimizer import load_weights
from edgefl_models.training.trainer import Trainer


def experts_of(package):
    random = np.random.default_rng(0)
    first = package.initial_weights(0)
    return [
        {n: t + random.normal(0, 0.1, t.shape).astype(np.float32) for n, t in first.items()}
        for _ in range(3)
    ]


@pytest.mark.parametrize("bits", [8, 4])
def test_adapters_share_one_base_and_the_gate_reads_it_bare(package_of, data_of, tmp_path, bits):
    package = package_of("bert", "classify", bits=bits)
    trainer, examples = Trainer(package), load_examples(package, data_of("classify")[1])
    trunk = trunk_of(package.initial_weights(0))
    tables = [feature_centroids(trainer, trunk, examples, 2, 4, seed) for seed in range(3)]
    mixture = Mixture(stacked(experts_of(package)), trunk, centroid_gate(tables), 2)
    write_bundle(package, mixture.with_graph(mixture_graph(package, mixture)), tmp_path)
    assert not trunk
    assert (tmp_path / BASE_FILE).read_bytes() == (package.folder / BASE_FILE).read_bytes()
    assert (tmp_path / WEIGHTS_FILE).stat().st_size < 4 * package.trainable_parameters
    batch = next(examples.batches(40))
    (ours,) = Sessions(tmp_path, 1).run(GRAPH_FILE, batch)
    (expected,) = TorchMixture(trainer.network, mixture).run(GRAPH_FILE, batch)
    assert np.median(np.abs(np.exp(ours) - np.exp(expected))) < 0.02 < np.exp(expected).std() / 2


def test_soft_tokens_give_an_experts_real_answer_and_carry_a_gradient(package_of):
    package = package_of("bert", "classify", bits=8)
    experts, generator = experts_of(package), generator_for(package)
    made_up = generator(torch.tensor([0, 1, 2]))
    panel = ExpertEnsemble(Trainer(package).network, Mixture(stacked(experts), {}, {}, 2))
    chances = panel.log_chances(made_up)
    chances[:, :, 0].sum().backward()
    assert generator.labels.weight.grad.abs().min() > 0
    assert made_up["ids"][:, 0].tolist() == [2, 2, 2]  # the tokenizer's own first token
    load_weights(network := Trainer(package).network.eval(), package.spec, experts[1])
    real = network({name: made_up[name] for name in ("ids", "mask")}).log_softmax(1)
    torch.testing.assert_close(chances[:, 1], real, atol=0.02, rtol=0)
