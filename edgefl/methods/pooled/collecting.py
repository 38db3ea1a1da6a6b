"""Fetches the experts from their hosts, one at a time, for a device's own bundle."""

from collections.abc import Iterator

from edgefl.calls.caller import Failure
from edgefl.methods.pooled.asking import Exchange, Unanswered, ask
from edgefl.methods.pooled.records import Collect, Pool
from edgefl_models.pooling.layout import MATRICES, BackboneKit, Expert
from edgefl_models.weights import Weights


def check_consent(exchange: Exchange, hosts: set[str]) -> None:
    """Raises Unanswered unless all of them consent, so that nothing is fetched in vain."""
    try:
        ask(exchange, dict.fromkeys(sorted(hosts), Collect()))
    except Unanswered as failed:
        if Failure.FORGOTTEN.value not in failed.reasons.values():
            raise
        ask(exchange, dict.fromkeys(sorted(hosts), Collect()))


def fetch_experts(
    exchange: Exchange, pool: Pool, kit: BackboneKit, hosts: set[str]
) -> Iterator[tuple[Expert, Weights]]:
    shapes = [(rows, columns) for rows, columns in map(kit.expert_shapes.__getitem__, MATRICES)]
    for host in sorted(hosts):
        for expert in pool.experts_of(host):
            matrices = ask(exchange, {host: Collect(expert)}, {host: shapes})[host]
            yield expert, dict(zip(MATRICES, matrices, strict=True))
