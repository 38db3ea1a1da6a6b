"""The device's half. Its memory is its residual."""

from dataclasses import dataclass

from edgefl.codecs import Codec
from edgefl.codecs.error_feedback import encode_with_residual
from edgefl.rounds.strategy import Encoded
from edgefl_models.weights import Weights, add, norm, scale, subtract

# Shares of the residual, chosen on validation data.
AHEAD = 0.5
KEPT = 0.9


@dataclass(frozen=True)
class FederatedDevice:
    codec: Codec

    def model(self, shared: Weights, memory: Weights) -> Weights:
        return shared

    def update(self, shared: Weights, memory: Weights, trained: Weights, plan: bytes) -> Encoded:
        return encode_with_residual(self.codec, subtract(trained, shared), memory, plan)

    def take_back(self, memory: Weights, payload: bytes) -> Weights:
        unsent = self.codec.decode(payload)
        if not memory:
            return unsent
        # Capped at its larger part, so that taking back never makes a residual grow.
        residual, cap = add(memory, unsent), max(norm(memory), norm(unsent))
        length = norm(residual)
        return scale(residual, cap / length) if length > cap else residual


class DeviceAhead(FederatedDevice):
    """For a budget so tight that the residual would pile up and go stale.

    It trains on from a part of what it has not yet sent, which it would otherwise learn and owe
    again, and it lets the residual fade.
    """

    def model(self, shared: Weights, memory: Weights) -> Weights:
        return add(shared, scale(memory, AHEAD)) if memory else shared

    def update(self, shared: Weights, memory: Weights, trained: Weights, plan: bytes) -> Encoded:
        not_in_trained = scale(memory, 1 - AHEAD)
        payload, residual = super().update(shared, not_in_trained, trained, plan)
        return Encoded(payload, scale(residual, KEPT))
