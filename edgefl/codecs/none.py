"""The baseline: every value as float32."""

from dataclasses import dataclass

from edgefl.codecs.exchange import Exchange, ExchangeSettings
from edgefl.codecs.payload import (
    Kind,
    finite,
    flat_tensors,
    header,
    open_payload,
    unflatten,
    value_count,
)
from edgefl_models.weights import Shapes, Weights


@dataclass(frozen=True)
class NoneCodec:
    shapes: Shapes

    def plan(self, weights: Weights, round_number: int) -> bytes:
        return b""

    def encode(self, update: Weights, plan: bytes) -> bytes:
        tensors = flat_tensors(update, self.shapes)
        parts = [finite(tensor).astype("<f4", copy=False).data for tensor in tensors]
        return b"".join([header(Kind.NONE, self.shapes), *parts])

    def decode(self, payload: bytes) -> Weights:
        reader = open_payload(payload, Kind.NONE, self.shapes)
        values = reader.floats(value_count(self.shapes))
        reader.finish()
        return unflatten(values, self.shapes)


def none_exchange(
    settings: ExchangeSettings, shapes: Shapes, adapters: bool, seed: int
) -> Exchange:
    return Exchange(NoneCodec(shapes), NoneCodec(shapes), momentum=0.6)
