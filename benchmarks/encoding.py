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
    copy = min(timeit.repeat(tensor.copy, number=1, repeat=REPEATS))
    encode = min(timeit.repeat(lambda: codec.encode(update, b""), number=1, repeat=REPEATS))
    decode = min(timeit.repeat(lambda: codec.decode(payload), number=1, repeat=REPEATS))
    return {
        "values": values,
        "keep": KEEP,
        "payload_bytes": len(payload),
        "copy_seconds": copy,
        "encode_seconds": encode,
        "decode_seconds": decode,
        "encode_over_copy": encode / copy,
    }
