import pytest

from edgefl.privacy.accounting import ORDERS, Charge, costs_of, epsilon_of


@pytest.mark.slow  # Opacus as a whole takes seconds to import
def test_the_module_loaded_by_its_path_agrees_with_the_public_accountant():
    from opacus.accountants import RDPAccountant

    accountant = RDPAccountant()
    for _ in range(50):
        accountant.step(noise_multiplier=1.3, sample_rate=0.02)
    expected = accountant.get_epsilon(1e-5, alphas=list(ORDERS))
    assert epsilon_of(costs_of(Charge(1.3, 0.02, 50)), 1e-5) == pytest.approx(expected)
