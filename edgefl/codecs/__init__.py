"""Codecs turn updates and steps into bytes and back."""

from dataclasses import replace

from edgefl.codecs.base import Codec, Exchange, Trainables
from edgefl.codecs.budgeted import BudgetedCodec, within_budget
from edgefl.codecs.kmeans import DOWN_OVER_UP, KMeansCodec
from edgefl.codecs.linear import LinearCodec
from edgefl.codecs.payload import PayloadError
from edgefl.job import Job
from edgefl.job.plugins import CODECS
from edgefl.job.tables import AUTO, SHARED

__all__ = ["Codec", "Exchange", "LinearCodec", "PayloadError", "Trainables", "make_exchange"]

CENTROIDS_OF_A_MEAN = 16
BUDGETS_OF_A_MEAN = 2


def codec_name(job: Job) -> str:
    """The job's codec, with "auto" resolved."""
    if job.exchange.codec != AUTO:
        return job.exchange.codec
    return SHARED if job.privacy.secure_sum else "kmeans"


def make_exchange(job: Job, model: Trainables) -> Exchange:
    """Builds both directions' codecs. What the job leaves open is chosen from what is trained."""
    codec: type[Codec] = CODECS[codec_name(job)]
    (up, down, momentum), settings, shapes = codec.exchange(job, model), job.exchange, model.shapes
    if settings.kb_up and not isinstance(up, LinearCodec):  # which keeps to it by itself
        up = within_budget(shapes, settings.kb_up, settings.centroids)
    return Exchange(
        up,
        within_budget(shapes, settings.kb_down, settings.centroids) if settings.kb_down else down,
        momentum if settings.momentum is None else settings.momentum,
    )


def for_means(up: Codec, down: Codec) -> Codec:
    """For a mean of many updates, which bears less loss than one.

    `up` decodes what it makes, unless `up` is linear. Then only this codec does.
    """
    if isinstance(up, LinearCodec):
        return for_means(down, down)
    if isinstance(up, BudgetedCodec):
        return replace(up, max_bytes=BUDGETS_OF_A_MEAN * up.max_bytes)
    if not isinstance(up, KMeansCodec):
        return up
    keep = down.keep if isinstance(down, KMeansCodec) else min(1.0, DOWN_OVER_UP * up.keep)
    return KMeansCodec(up.shapes, max(up.keep, keep), max(up.centroids, CENTROIDS_OF_A_MEAN))
