import numpy as np
import pytest
import torch

from edgefl.methods.one_shot.model.centroids import centroids_of
from edgefl.methods.one_shot.model.gates import centroid_gate
from edgefl.methods.one_shot.model.generator_gate import train_gate
from edgefl.methods.one_shot.model.graph import mixture_graph
from edgefl.methods.one_shot.model.reference import TorchMixture, routing_weights
from edgefl_models.mixture_layout import Mixture, stacked, trunk_of
from edgefl_models.serving.sessions import Sessions
from edgefl_models.spec import GRAPH_FILE


def mixture_of(toy, gate, experts=4):
    """Experts that all differ, behind centroids that point anywhere."""
    random = np.random.default_rng(0)
    varied = [
        {n: t + random.normal(0, 0.05, t.shape).astype(np.float32) for n, t in toy.weights.items()}
        for _ in range(experts)
    ]
    if gate == "uniform":
        return Mixture(stacked(varied), {}, {}, experts)
    tables = [*random.normal(size=(experts, 3, 32)).astype(np.float32)]
    mixture = Mixture(stacked(varied), trunk_of(toy.weights), centroid_gate(tables), 2)
    if gate == "generator":
        return mixture._replace(gate=train_gate(toy.package, mixture, steps=3, seed=0))
    return mixture


def served(toy, mixture, make_bundle):
    sessions = Sessions(
        make_bundle(toy.package, mixture.with_graph(mixture_graph(toy.package, mixture))), 1
    )
    return lambda batch: sessions.run(GRAPH_FILE, batch)[0]


@pytest.mark.parametrize(
    ("name", "gate"),
    [
        ("rows", "centroids"),
        ("rows", "uniform"),
        ("regress", "centroids"),
        ("windows", "generator"),
        ("pairs", "generator"),
    ],
)
def test_the_graph_answers_as_torch_does_alone_or_in_a_batch(toy, make_bundle, name, gate):
    toy = toy(name)
    mixture, batch = mixture_of(toy, gate), next(toy.examples.batches(24))
    run = served(toy, mixture, make_bundle)
    expected = TorchMixture(toy.trainer.network, mixture).run(GRAPH_FILE, batch)[0]
    np.testing.assert_allclose(run(batch), expected, rtol=2e-3, atol=2e-3, equal_nan=False)
    alone = run({key: array[5:6] for key, array in batch.items()})
    np.testing.assert_allclose(alone, expected[5:6], rtol=2e-3, atol=2e-3, equal_nan=False)


def test_an_expert_that_is_not_among_the_top_k_is_not_run(toy, make_bundle):
    toy = toy("rows")
    mixture, row = mixture_of(toy, "centroids"), next(toy.examples.batches(1))
    engine = TorchMixture(toy.trainer.network, mixture)
    engine.run(GRAPH_FILE, row)
    assert engine.counts.sum() == 2
    # Even at a weight of zero, these would spoil the sum.
    mixture.experts["head.bias"][engine.counts == 0] = np.nan
    assert np.isfinite(served(toy, mixture, make_bundle)(row)).all()
    mixture.experts["head.bias"][engine.counts.argmax()] = np.nan
    assert np.isnan(served(toy, mixture, make_bundle)(row)).all()


def test_the_weights_do_not_jump_where_two_experts_change_places():
    before, after = routing_weights(torch.tensor([[1.0, 0.5001, 0.5], [1.0, 0.5, 0.5001]]), top_k=2)
    assert (before > 0).tolist() == [True, True, False]
    assert (after > 0).tolist() == [True, False, True]
    assert (before - after).abs().max() < 1e-3


def test_no_centroid_stands_for_fewer_points_than_the_minimum():
    # Each point has an axis of its own, so a mean shows which points are in it.
    places = np.random.default_rng(0).normal(0, 3, (60, 2))
    points = np.hstack([places, np.eye(60)]).astype(np.float32)
    table = centroids_of(points, count=32, minimum=8, seed=0)
    members = (table[table.any(1), 2:] > 0).sum(1)
    assert len(members) > 2 and members.min() >= 8 and members.sum() == 60
    assert not centroids_of(points[:7], count=32, minimum=8, seed=0).any()
    assert not centroids_of(points[[0, 1, 2] * 20], count=32, minimum=8, seed=0).any()
