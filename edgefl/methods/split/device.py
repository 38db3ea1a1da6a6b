"""A device that trains a model's ends, and calls the gateway for the rest."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, cast

from edgefl.methods.split.gateway_client import GatewayClient
from edgefl.methods.split.settings import SplitSettings
from edgefl.privacy.ledger import Ledger
from edgefl.roles.device import DeviceContext, DeviceRole, LocalResult
from edgefl.rounds.device_state import Train
from edgefl.transport.link import Packet
from edgefl.wire import topics
from edgefl_models.errors import Unavailable
from edgefl_models.examples import Examples

if TYPE_CHECKING:
    from edgefl.methods.split.model.trainer import SplitTrainer
    from edgefl.methods.split.turn import Turns

log = logging.getLogger(__name__)


class SplitDeviceRole(DeviceRole):
    """Split learning's part in a device."""

    why_no_validation = "its rows would have to cross to the gateway"

    def __init__(self, context: DeviceContext) -> None:
        super().__init__(context)
        session, patience_s = context.session, SplitSettings.of(self.job).patience_s
        assert session
        self._client = GatewayClient(
            context.store.membership(), topics.CALLS, patience_s, session.publish
        )
        self._turns: Turns | None = None
        session.link.subscribe(self._client.topic)

    def train(self, order: Train, examples: Examples, ledger: Ledger | None) -> LocalResult:
        from edgefl.methods.split.turn import Turns

        trainer = cast("SplitTrainer", self.context.trainer())
        self._turns = self._turns or Turns(self.job, self.strategy, trainer, self.name)
        try:
            made = self._turns.take(self._client.call, order, examples)
        except Unavailable as why:
            log.warning("this turn is lost, and the gateway will call for another. %s", why)
            return LocalResult(None)
        return LocalResult(made, self.job.train.steps)

    def on_contact(self) -> None:
        self._client.trust(self.context.store.membership())

    def on_call(self, packet: Packet) -> None:
        self._client.receive(packet.payload)

    def close(self) -> None:
        self._client.close()
