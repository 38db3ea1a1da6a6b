"""The baseline: every value as float32."""

from edgefl.codecs.base import Codec
from edgefl.codecs.payload import (
    Kind,
    finite,
    flat_tensors,
    header,
    open_payload,
    unflatten,
    value_count,
)
from edgefl_models.weights import Weights


class NoneCodec(Codec):
    """The codec that does not compress."""

    def encode(self, update: Weights, plan: bytes) -> bytes:
        tensors = flat_tensors(update, self.shapes)
        parts = [finite(tensor).astype("<f4", copy=False).data for tensor in tensors]
        return b"".join([header(Kind.NONE, self.shapes), *parts])

    def decode(self, payload: bytes) -> Weights:
        reader = open_payload(payload, Kind.NONE, self.shapes)
        values = reader.floats(value_count(self.shapes))
        reader.finish()
        return unflatten(values, self.shapes)
