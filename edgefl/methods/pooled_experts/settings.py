"""The job's [pooled] table, and what pooled experts rule out."""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta

from edgefl.job import Job
from edgefl.job.conflicts import ruled_out
from edgefl.job.tables import ExchangeSettings
from edgefl_models.plugins import PluginSettings

METHOD = 'method "pooled-experts"'
_RULED_OUT = {
    "privacy.secure_sum": "sums no updates",
    "privacy.epsilon": "shows other devices each token's hidden state",
    "aggregate simulate.bad": "combines no updates",
    "train.update": "takes its own local steps",
    "round.buffer round.staleness": "has devices take turns, and none is late",
    "round.sample": "trains a backbone only in its device's turns",
    "round.new_rows round.release_every": "has one release, after its last round",
    "simulate.faults.away": "needs every host at a simulation's end, to score whole models",
}


class PooledSettings(PluginSettings, frozen=True, kw_only=True):
    """The [pooled] table."""

    table = "pooled"

    bits: Literal[8, 32] | None = None  # None is 32 where train.bits is, and 8 otherwise
    backbone: Literal["own", "relay"] = "own"
    patience_s: Annotated[float, Meta(ge=1, le=10**5)] = 20.0


def conflicts_of(job: Job) -> Iterator[str]:
    yield from ruled_out(job, METHOD, _RULED_OUT)
    if job.model.name != "moe":
        yield (
            f'{METHOD} shares out the experts of a mixture, and model.name "{job.model.name}" is '
            'none. Set model.name to "moe".'
        )
    if job.exchange not in (ExchangeSettings(), ExchangeSettings(codec="kmeans")):
        yield f"{METHOD} sends no weights, so [exchange] does not apply. Use pooled.bits."
