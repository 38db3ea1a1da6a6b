"""Federated averaging with momentum, compressed both ways with residuals."""

from edgefl.codecs import make_exchange
from edgefl.job import Job
from edgefl.methods.federated.device import DeviceAhead, FederatedDevice
from edgefl.methods.federated.gateway import FederatedGateway
from edgefl.methods.method import Learnable, Method


def federated(job: Job, model: Learnable) -> Method:
    exchange = make_exchange(
        job.exchange,
        model.shapes,
        adapters=model.adapters,
        seed=job.seed,
        language=model.language,
        summable=job.privacy.secure_sum,
    )
    return Method(
        model.shapes,
        lambda: model.initial_weights(job.seed),
        exchange.up,
        exchange.down,
        FederatedGateway(exchange.down, exchange.momentum),
        (DeviceAhead if job.exchange.kb_up else FederatedDevice)(exchange.up),
    )
