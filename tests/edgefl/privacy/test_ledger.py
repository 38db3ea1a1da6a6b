import msgspec
import pytest
from msgspec.structs import replace

from benchmarks.privacy.differential import second_opinion
from edgefl.job.file import load_job
from edgefl.privacy.accounting import budget_of
from edgefl.privacy.ledger import Guarantee, Ledger, Spent, open_account
from edgefl_models.errors import EdgeflError

JOB = load_job(None, ["rounds=4", "privacy.epsilon=1"])


def pay_for_job(ledger, records=1000):
    return [ledger.charge_round(records, JOB.train, left) for left in range(JOB.rounds, 0, -1)]


@pytest.mark.parametrize("records", [5, 1000, 50_000])
def test_a_job_spends_its_budget_and_no_more_by_a_second_accountant(records):
    ledger = Ledger(open_account(JOB))
    ledger.count_once(records)
    pay_for_job(ledger, records)
    account = ledger.account
    assert account.budget.used(account.costs) == pytest.approx(account.budget.total, rel=1e-3)
    assert 0.1 < second_opinion(msgspec.to_builtins(account.charges), 1e-5) <= account.spent <= 1
    with pytest.raises(Spent, match="epsilon of 1 is spent"):
        ledger.charge_round(records, JOB.train, 1)


def test_a_round_that_is_trained_twice_is_paid_for_by_more_noise():
    ledger = Ledger(open_account(JOB))
    first = ledger.charge_round(10**6, JOB.train, 4)
    assert pay_for_job(ledger, 10**6)[-1].noise > first.noise
    assert ledger.account.spent <= 1


def test_a_charge_that_cannot_be_saved_is_not_granted():
    def full_disk(account):
        raise OSError("no space")

    ledger = Ledger(open_account(JOB), save=full_disk)
    with pytest.raises(OSError, match="no space"):
        ledger.charge_round(1000, JOB.train, 4)
    assert ledger.account.charges == ()


def test_the_ceiling_counts_earlier_jobs_and_stops_a_later_one():
    ceiling = Guarantee(1.05, 1e-5)
    first = Ledger(open_account(JOB), ceiling=ceiling)
    assert first.fits_ceiling()
    pay_for_job(first)
    second = Ledger(open_account(JOB), other_jobs=first.account.costs, ceiling=ceiling)
    assert not second.fits_ceiling()
    with pytest.raises(Spent, match="ceiling"):
        pay_for_job(second)
    assert not Ledger(
        open_account(replace(JOB, privacy=replace(JOB.privacy, epsilon=2))), ceiling=ceiling
    ).fits_ceiling()


def test_the_reported_count_is_noised():
    counts = set()
    for _ in range(8):
        (ledger := Ledger(open_account(JOB))).count_once(10_000)
        counts.add(ledger.records)
    assert len(counts) > 2 and all(abs(count - 10_000) < 500 for count in counts)


def test_an_epsilon_that_no_noise_gives_is_refused():
    with pytest.raises(EdgeflError, match="Raise either"):
        budget_of(1e-4, 1e-9)
