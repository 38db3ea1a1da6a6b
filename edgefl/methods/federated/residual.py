"""Error feedback: what a codec leaves out now is sent in a later round."""

from edgefl.codecs import Codec
from edgefl.methods.method import Encoded
from edgefl_models.weights import Weights, add, subtract


def encode_with_residual(codec: Codec, change: Weights, residual: Weights, plan: bytes) -> Encoded:
    """An empty residual stands for zeros, so a lossless codec stores none."""
    owed = add(change, residual) if residual else change
    payload = codec.encode(owed, plan)
    left = subtract(owed, codec.decode(payload))
    return Encoded(payload, left if any(tensor.any() for tensor in left.values()) else {})
