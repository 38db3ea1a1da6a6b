"""A job as it would be under each defence."""

from msgspec.structs import replace

from edgefl.aggregation.settings import AggregateSettings
from edgefl.codecs import SUMMABLE
from edgefl.codecs.exchange import ExchangeSettings
from edgefl.job import Job
from edgefl.privacy.settings import PrivacySettings

DEFAULT_EPSILON = 8.0


def sealed(job: Job) -> Job:
    return replace(job, privacy=PrivacySettings())


def summed(job: Job) -> Job:
    picked = ExchangeSettings(codec="auto", momentum=job.exchange.momentum)
    given = replace(job.exchange, kb_up=None, kb_down=None)  # budgeted updates cannot be summed
    return replace(
        job,
        exchange=given if given.codec in SUMMABLE else picked,
        aggregate=AggregateSettings(norm_bound=0, weight_cap=job.aggregate.weight_cap),
        privacy=PrivacySettings(secure_sum=True, threshold=job.privacy.threshold),
    )


def private(job: Job) -> Job:
    given = job.privacy
    if given.protects_records:
        return replace(job, privacy=replace(given, secure_sum=False))
    epsilon = given.epsilon or DEFAULT_EPSILON
    return replace(job, privacy=PrivacySettings(epsilon=epsilon, delta=given.delta))
