"""How long the kmeans codec takes on a large update, beside a plain copy of it."""

import timeit

import numpy as np

from edgefl.codecs import make_exchange
from edgefl.codecs.base import Trainables
from edgefl.job import Job
from edgefl.job.tables import ExchangeSettings

KEEP = 0.03
REPEATS = 9


def measure_encoding(values: int = 10_000_000) -> dict[str, float]:
    """Each time is the best of several, on one thread, for one tensor of normal values."""
    tensor = np.random.default_rng(0).standard_normal(values, np.float32)
    update = {"weight": tensor}
    settings = ExchangeSettings(keep_up=KEEP)
    codec = make_exchange(Job(exchange=settings), Trainables({"weight": tensor.shape})).up
    payload = codec.encode(update, b"")
    work = tensor.copy, lambda: codec.encode(update, b""), lambda: codec.decode(payload)
    copy, encode, decode = (min(timeit.repeat(each, number=1, repeat=REPEATS)) for each in work)
    return {
        "values": values,
        "keep": KEEP,
        "payload_bytes": len(payload),
        "copy_seconds": copy,
        "encode_seconds": encode,
        "decode_seconds": decode,
        "encode_over_copy": encode / copy,
    }
