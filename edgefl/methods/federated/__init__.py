"""Federated averaging with momentum, compressed both ways with residuals."""

from edgefl.codecs import make_exchange
from edgefl.codecs.payload import value_count
from edgefl.job import Job
from edgefl.methods.federated.device import DeviceAhead, FederatedDevice
from edgefl.methods.federated.gateway import FederatedGateway
from edgefl.rounds.strategy import Learnable, Strategy

TIGHT_BITS_A_VALUE = 0.5


def _is_tight(kb_up: float | None, model: Learnable) -> bool:
    if kb_up is None or model.adapters:
        return False
    return kb_up * 8000 < TIGHT_BITS_A_VALUE * value_count(model.shapes)


def federated(job: Job, model: Learnable) -> Strategy:
    exchange = make_exchange(
        job.exchange,
        model.shapes,
        adapters=model.adapters,
        seed=job.seed,
        language=model.language,
        summable=job.privacy.secure_sum,
    )
    return Strategy(
        model.shapes,
        lambda: model.initial_weights(job.seed),
        exchange.up,
        exchange.down,
        FederatedGateway(exchange.down, exchange.momentum),
        (DeviceAhead if _is_tight(job.exchange.kb_up, model) else FederatedDevice)(exchange.up),
    )
