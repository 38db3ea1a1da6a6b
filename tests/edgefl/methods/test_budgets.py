from types import SimpleNamespace

import pytest

from deployment import UNMASKED
from edgefl.audit.defences import summed
from edgefl.codecs.kmeans import KMeansCodec
from edgefl.codecs.shared import SharedCodec
from edgefl.job.file import load_job
from edgefl.methods import method_of
from edgefl_models.settings import TrainSettings


def model(rows=8000, adapters=False, language=True, task="classify"):
    return SimpleNamespace(
        spec=SimpleNamespace(train=TrainSettings(), task=task),
        shapes={"weight": (rows, 100)},
        adapters=adapters,
        language=language,
    )


@pytest.mark.parametrize(
    ("package", "settings", "budgets"),
    [
        (model(), "", (127, 300)),
        (model(), "exchange.kb_up=7.5", (7.5, 300)),
        (model(adapters=True), "", (83, 83)),
        (model(rows=100), "", (None, None)),
        (model(language=False), "", (None, None)),
        (model(rows=11_000, language=False), "", (24, 40)),
        (model(), "exchange.keep_up=0.1", (None, None)),
        (model(), "exchange.codec=none", (None, None)),
        (model(), "privacy.secure_sum=true", (None, None)),
        (model(), "aggregate.rule=median", (None, None)),
        (model(rows=800, language=False, task="forecast"), "", (50, 50)),
        (model(rows=800, language=False, task="forecast"), "privacy.secure_sum=true", (50, 50)),
        (model(), "method=split", (None, None)),
    ],
)
def test_a_new_job_gets_budgets_where_they_suit(package, settings, budgets):
    job = method_of(load_job(None, [UNMASKED, *settings.split()])).resolved(package)
    assert (job.exchange.kb_up, job.exchange.kb_down) == budgets


@pytest.mark.parametrize("codec", ["kmeans", "auto"])
def test_the_audit_sums_a_budgeted_job_as_secure_aggregation_would(codec):
    job = summed(load_job(None, [UNMASKED, f"exchange.codec={codec}", "exchange.kb_up=5"]))
    assert isinstance(method_of(method_of(job).resolved(model())).strategy(model()).up, SharedCodec)


def test_a_stored_job_without_budgets_keeps_the_payloads_that_its_devices_read():
    strategy = method_of(load_job(None, [UNMASKED])).strategy(model())
    assert isinstance(strategy.up, KMeansCodec) and isinstance(strategy.down, KMeansCodec)
