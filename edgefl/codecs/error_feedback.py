"""Error feedback: what a codec leaves out now is sent in a later round."""

from edgefl.codecs import Codec
from edgefl.codecs.sparse import decode_sparse
from edgefl.rounds.strategy import Encoded
from edgefl_models.weights import Weights


def encode_with_residual(codec: Codec, change: Weights, residual: Weights, plan: bytes) -> Encoded:
    """Uses `change` up: it becomes the next residual, which spares two copies of the model.

    An empty residual stands for zeros, so a lossless codec stores none.
    """
    for name, tensor in residual.items():
        change[name] += tensor
    payload = codec.encode(change, plan)
    for name, (positions, values) in decode_sparse(codec, payload).items():
        flat = change[name].ravel()
        flat[positions] -= values
        change[name] = flat.reshape(change[name].shape)
    return Encoded(payload, change if any(tensor.any() for tensor in change.values()) else {})
