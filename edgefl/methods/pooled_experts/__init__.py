"""Pooled experts (PC-MoE): each device keeps its backbone, and hosts a share of the experts.

No weights are common to the fleet. What the gateway versions in their place is a fingerprint of
the backbones that every turn so far has led to.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from edgefl.codecs.none import NoneCodec
from edgefl.methods import Method
from edgefl.methods.pooled_experts.settings import PooledSettings, conflicts_of
from edgefl.privacy.grants import ACTIVATIONS, MODEL
from edgefl.rounds.strategy import AveragingGateway, DeviceHalf, Strategy
from edgefl_models.package import ModelPackage
from edgefl_models.weights import Shapes, Weights, zeros

if TYPE_CHECKING:
    from edgefl.roles.device import DeviceContext, DeviceRole
    from edgefl.roles.gateway import GatewayContext, GatewayRole
    from edgefl_models.training.trainer import Trainer

FINGERPRINT = "fingerprint"
SHAPES: Shapes = {FINGERPRINT: (32,)}


class _OwnCheckpoint(DeviceHalf):
    """A device that keeps its weights in a checkpoint of its own. Its turn makes its update."""

    def model(self, shared: Weights, memory: Weights) -> Weights:
        return {}

    def take_back(self, memory: Weights, payload: bytes) -> Weights:
        return memory


class PooledExperts(Method):
    """The method for a mixture that is too large for any one device."""

    Settings = PooledSettings
    collects_models = True
    device_model = "the job's backbone"
    traffic_note = "Nearly all of it passes between devices."
    conflicts = staticmethod(conflicts_of)

    def needs_grants(self) -> Collection[str]:
        lends_backbone = PooledSettings.of(self.job).backbone == "relay"
        return (ACTIVATIONS, MODEL) if lends_backbone else (ACTIVATIONS,)

    def strategy(self, package: ModelPackage) -> Strategy:
        codec = NoneCodec(SHAPES)
        halves = AveragingGateway(codec), _OwnCheckpoint(codec)
        return Strategy(SHAPES, lambda: zeros(SHAPES), codec, codec, *halves, personal=True)

    def trainer(self, package: ModelPackage, **options: Any) -> Trainer:
        from edgefl.methods.pooled_experts.model.layout import BackbonePackage
        from edgefl.methods.pooled_experts.model.routing import backbone_trainer

        return backbone_trainer(BackbonePackage(package.folder), **options)

    def gateway_role(self, context: GatewayContext) -> GatewayRole:
        from edgefl.methods.pooled_experts.gateway import PooledGatewayRole

        return PooledGatewayRole(context)

    def device_role(self, context: DeviceContext) -> DeviceRole:
        from edgefl.methods.pooled_experts.device import PooledDeviceRole

        return PooledDeviceRole(context)
