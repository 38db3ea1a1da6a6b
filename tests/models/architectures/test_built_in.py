import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from edgefl_models.architectures.base import Runtime
from edgefl_models.architectures.moe import MoELayer
from edgefl_models.errors import EdgeflError
from edgefl_models.spec import GRAPH_FILE
from edgefl_models.training.optimizer import load_weights


@pytest.fixture
def mixture(toy):
    torch.manual_seed(0)
    layer = MoELayer(toy("rows").package.spec, Runtime())
    for tensor in layer.parameters():
        torch.nn.init.normal_(tensor, std=0.2)
    return layer


@pytest.mark.parametrize("exporting", [False, True])
@pytest.mark.parametrize("tokens", [1, 50])
def test_mixture_is_the_gated_sum_of_the_top_experts(mixture, tokens, exporting):
    mixture.runtime.exporting = exporting
    x = torch.randn(tokens, 32)
    logits, chosen = (x @ mixture.router.T).topk(2)
    gates = torch.zeros(tokens, 4).scatter(1, chosen, logits.softmax(-1))
    hidden = F.gelu(torch.einsum("tw,ehw->teh", x, mixture.up))
    torch.testing.assert_close(
        mixture(x), torch.einsum("teh,ewh,te->tw", hidden, mixture.down, gates)
    )


def test_only_chosen_experts_are_computed(mixture):
    with FlopCounterMode(display=False) as counter:
        mixture(torch.randn(50, 32))
    weights_used = mixture.router.numel() + 2 * (mixture.up[0].numel() + mixture.down[0].numel())
    assert counter.get_total_flops() == 2 * 50 * weights_used


def test_balancing_loss_spreads_a_crowded_load(mixture):
    x = torch.randn(400, 32) + 1
    mixture(x)
    crowded = mixture.imbalance.item()
    for _ in range(100):
        mixture(x)
        mixture.router.data -= 0.05 * torch.autograd.grad(mixture.imbalance, mixture.router)[0]
    assert mixture.imbalance.item() < 1.05 < crowded


def test_score_gives_each_experts_share(toy):
    rows = toy("rows")
    (shares,) = rows.trainer.evaluate(rows.weights, rows.examples).expert_shares
    assert len(shares) == 4 and sum(shares) == pytest.approx(1)


def test_padding_is_neither_computed_nor_seen(toy):
    text = toy("text")
    network, encoder = text.trainer.network.eval(), text.package.task.encoder
    load_weights(network, text.package.spec, text.weights)
    batch, seen = encoder.batch(["lamp", "please start the pump again today"]), []
    layer = network.get_submodule("backbone.encoder.blocks.0.feed_forward")
    with layer.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0]))):
        together = network.run(GRAPH_FILE, batch)[0]
    assert seen == [batch["mask"].sum()]
    alone = network.run(GRAPH_FILE, encoder.batch(["lamp"]))[0]
    np.testing.assert_allclose(together[:1], alone, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize(
    "sizes",
    [{"width": 4096, "layers": 48}, {"name": "moe", "width": 1024, "layers": 4, "experts": 256}],
)
def test_model_that_is_too_large_is_refused_from_its_sizes(toy, make_package, sizes):
    with pytest.raises(EdgeflError, match=r"has [\d,]{13} parameters .* Lower the sizes"):
        make_package(toy("rows").train_file, **sizes)
