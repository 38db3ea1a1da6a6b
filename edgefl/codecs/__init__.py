"""Codecs turn updates and steps into bytes and back."""

from collections.abc import Callable

from edgefl.codecs.exchange import Codec, Exchange, ExchangeSettings
from edgefl.codecs.grid import (
    coarse_exchange,
    grid_exchange,
    rows_on_grid_exchange,
    summable_exchange,
)
from edgefl.codecs.kmeans import for_language, kmeans_exchange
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
    if language and not adapters:
        settings = for_language(settings)
    exchange = (SUMMABLE if summable else CODECS)[settings.codec](settings, shapes, adapters, seed)
    if settings.momentum is None:
        return exchange
    return exchange._replace(momentum=settings.momentum)
