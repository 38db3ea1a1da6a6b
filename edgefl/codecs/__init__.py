"""Codecs turn updates and steps into bytes and back."""

from collections.abc import Callable
from dataclasses import replace

from edgefl.codecs.budgeted import BudgetedCodec, within_budget
from edgefl.codecs.exchange import Codec, Exchange, ExchangeSettings
from edgefl.codecs.grid import (
    coarse_exchange,
    grid_exchange,
    rows_on_grid_exchange,
    summable_exchange,
)
from edgefl.codecs.kmeans import DOWN_OVER_UP, KMeansCodec, for_language, kmeans_exchange
from edgefl.codecs.none import none_exchange
from edgefl.codecs.payload import PayloadError
from edgefl.codecs.rows import rows_exchange
from edgefl_models.errors import EdgeflError
from edgefl_models.weights import Shapes

__all__ = ["CODECS", "Codec", "Exchange", "ExchangeSettings", "PayloadError", "make_exchange"]

CODECS: dict[str, Callable[[ExchangeSettings, Shapes, bool, int], Exchange]] = {
    "kmeans": kmeans_exchange,
    "rows": rows_exchange,
    "grid": grid_exchange,
    "coarse": coarse_exchange,
    "none": none_exchange,
    "auto": kmeans_exchange,
}
# What a codec's name means under secure sum.
SUMMABLE = {
    "rows": rows_on_grid_exchange,
    "grid": grid_exchange,
    "coarse": coarse_exchange,
    "auto": summable_exchange,
}
CENTROIDS_OF_A_MEAN = 16
BUDGETS_OF_A_MEAN = 2


def make_exchange(
    settings: ExchangeSettings,
    shapes: Shapes,
    *,
    adapters: bool,
    seed: int,
    language: bool = False,
    summable: bool = False,
) -> Exchange:
    """Builds both directions' codecs. What the job leaves open is chosen from what is trained."""
    if settings.codec not in CODECS:
        raise EdgeflError(
            f'exchange.codec is "{settings.codec}". Choose one of: {", ".join(CODECS)}.'
        )
    thinned = for_language(settings) if language and not adapters else settings
    build = (SUMMABLE if summable else CODECS)[settings.codec]
    up, down, momentum = build(thinned, shapes, adapters, seed)
    return Exchange(
        within_budget(shapes, settings.kb_up, settings.centroids) if settings.kb_up else up,
        within_budget(shapes, settings.kb_down, settings.centroids) if settings.kb_down else down,
        momentum if settings.momentum is None else settings.momentum,
    )


def for_means(up: Codec, down: Codec) -> Codec:
    """For a mean of many updates, which bears less loss than one. `up` decodes what it makes."""
    if isinstance(up, BudgetedCodec):
        return replace(up, max_bytes=BUDGETS_OF_A_MEAN * up.max_bytes)
    if not isinstance(up, KMeansCodec):
        return up
    keep = down.keep if isinstance(down, KMeansCodec) else min(1.0, DOWN_OVER_UP * up.keep)
    return KMeansCodec(up.shapes, max(up.keep, keep), max(up.centroids, CENTROIDS_OF_A_MEAN))
