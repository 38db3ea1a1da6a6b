from types import SimpleNamespace

import pytest
import torch

from edgefl_models.training.fedprox import FedProx
from edgefl_models.training.local_update import LOCAL_UPDATES, LocalUpdate
from edgefl_models.weights import norm, subtract, weights_sha256


def test_mu_comes_from_the_jobs_table():
    build = LOCAL_UPDATES["fedprox"].from_job
    assert build(SimpleNamespace(tables={})) == FedProx(0.01)
    assert build(SimpleNamespace(tables={"fedprox": {"mu": 2}})) == FedProx(2.0)


@pytest.mark.parametrize("name", ["rows", "pairs"], ids=["4 bits", "32 bits"])
def test_gradient_gains_that_of_the_proximal_term_of_the_exact_weights(toy, name):
    made, mu = toy(name), 0.7

    def after_two_steps(local_update):
        local = made.trainer.begin_round(made.package.initial_weights(0), made.examples, seed=0)
        for _ in range(2):
            LocalUpdate().gradient(local)
            local.optimizer.step(0.01)
        loss = local_update.gradient(local)
        return local, loss, {n: w.grad.clone() for n, w in local.network.trainable().items()}

    _, plain_loss, plain = after_two_steps(LocalUpdate())
    local, loss, proximal = after_two_steps(FedProx(mu))
    exact = {n: torch.tensor(w, requires_grad=True) for n, w in local.optimizer.weights().items()}
    term = mu / 2 * sum((w - torch.tensor(local.first[n])).square().sum() for n, w in exact.items())
    term.backward()
    assert term > 0.01 and loss == plain_loss
    expected = {n: plain[n] + w.grad for n, w in exact.items()}
    torch.testing.assert_close(proximal, expected, rtol=1e-6, atol=1e-8)


def test_mu_of_zero_is_plain_training_and_a_large_mu_shortens_the_update(toy):
    rows = toy("rows")
    first = rows.package.initial_weights(0)
    plain, zero, strong = (
        subtract(
            rows.trainer.train(
                first, rows.examples, seed=0, progress=0, steps=10, local_update=each
            ).weights,
            first,
        )
        for each in (LocalUpdate(), FedProx(0.0), FedProx(10.0))
    )
    assert weights_sha256(zero) == weights_sha256(plain)
    assert norm(strong) < 0.5 * norm(plain)
