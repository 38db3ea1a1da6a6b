import pytest

from edgefl.codecs import codec_name, make_exchange
from edgefl.codecs.base import Trainables
from edgefl.job.file import load_job
from edgefl_models.errors import EdgeflError

SUM, DEVICE = "privacy.secure_sum=true", "privacy.epsilon=4 privacy.unit=device"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (f"{SUM} exchange.codec=kmeans", "choose from: coarse, grid, rows"),
        (f"{SUM} exchange.codec=none", "choose from: coarse, grid, rows"),
        (f"{SUM} aggregate.rule=median", "compares them"),
        (f"{SUM} aggregate.norm_bound=3", "cannot be checked"),
        (f"{SUM} round.buffer=3", "no late update"),
        (f"{SUM} round.staleness=1", "no late update"),
        (f"{SUM} round.sample=2", "a sum of 3 devices"),
        (f"{SUM} simulate.devices=2", "a sum of 3 devices"),
        (f"{SUM} {DEVICE}", "must bound each one"),
        (f"{DEVICE} round.buffer=3", "whole rounds"),
        (f"{DEVICE} aggregate.rule=krum", "noise to a sum"),
        (f"{DEVICE} aggregate.norm_bound=3", "bounds updates by privacy.clip"),
        (f"{DEVICE} exchange.codec=trustformer", "the weights of one device"),
        ("privacy.epsilon=1 privacy.clip=1e-30", "too small to be enforced"),
        ("privacy.epsilon=1 round.new_rows=5", "for good"),
        ("privacy.epsilon=1 privacy.method=dp-fedsam", "protects devices"),
        ("privacy.unit=device", "no differential privacy"),
        ("exchange.kb_up=9 exchange.keep_up=0.1", "both say how much"),
        ("exchange.kb_down=9 exchange.codec=rows", "kb_down is for"),
        ("exchange.kb_up=9 method=split", "kb_up is for"),
        (f"{SUM} exchange.kb_up=9", "kb_up is for"),
        ("privacy.threshold=5", "Set privacy.secure_sum"),
    ],
)
def test_settings_that_cannot_hold_together_are_refused_with_the_reason(settings, reason):
    with pytest.raises(EdgeflError, match=reason):
        load_job(None, settings.split())


@pytest.mark.parametrize(
    ("rows", "adapters", "coarse"),
    [(100, False, False), (10**4, True, False), (10**4, False, True)],
)
def test_secure_aggregation_picks_a_codec_when_the_job_names_none(rows, adapters, coarse):
    job, model = load_job(None, [SUM]), Trainables({"weight": (rows, 64)}, adapters)
    assert codec_name(job, model) == ("coarse" if coarse else "grid")
    assert (make_exchange(job, model).up.levels < 127) == coarse
