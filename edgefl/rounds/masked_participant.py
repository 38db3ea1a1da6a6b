"""Secure aggregation on a device. No update leaves it unmasked, and none leaves it twice."""

import hashlib
from random import Random

import numpy as np

from edgefl.codecs.base import LinearCodec
from edgefl.privacy.secure_aggregation import records
from edgefl.privacy.secure_aggregation.client import MaskingClient
from edgefl.privacy.secure_aggregation.masks import whole_loss
from edgefl.privacy.secure_aggregation.records import (
    AskKeys,
    AskUpdate,
    Refused,
    Request,
    Withdrawal,
)
from edgefl.rounds.device_state import Contribution, DeviceState, Tell, Train
from edgefl.rounds.participant import Actions, Participant
from edgefl.rounds.strategy import Strategy
from edgefl.wire.errors import Dropped
from edgefl.wire.keys import Identity
from edgefl.wire.messages import Answer, Call, Notice, Update
from edgefl_models.weights import Weights


class MaskedParticipant(Participant):
    """A device's side of the protocol under secure aggregation."""

    def __init__(
        self,
        strategy: Strategy,
        state: DeviceState,
        random: Random,
        identity: Identity,
        threshold: int,
    ) -> None:
        super().__init__(strategy, state, random)
        self._identity, self._threshold = identity, threshold
        self._client: MaskingClient | None = None
        self._masks_for: Call | None = None
        self._training_for: Call | None = None

    def _on_notice(self, notice: Notice, now: float) -> Actions:
        actions = super()._on_notice(notice, now)
        try:
            request = records.read(notice.request) if notice.request else None
        except Dropped:
            request = None
        reply = self._reply(request) if isinstance(request, Request) else None
        if isinstance(request, AskUpdate) and reply is None:
            self._masks_for = notice.call
        elif request or not self.training:
            self._masks_for = None
        return [*actions, Tell(Answer(records.pack(reply)))] if reply else actions

    def _reply(self, request: Request) -> records.Reply | None:
        if self._client is None or self._client.attempt != request.attempt:
            self._client, pending = None, self.state.pending
            if isinstance(request, AskUpdate) and pending and pending.id[:16] == request.attempt:
                return None  # masked before a restart, and still good
            if not isinstance(request, AskKeys):
                return Withdrawal(request.attempt, "it has restarted")
            self._client = MaskingClient(request.attempt, self._identity, self._threshold)
        try:
            return self._client.answer(request)
        except Refused as refusal:
            self._client = None
            return Withdrawal(request.attempt, str(refusal)[:200])

    def _has_masks_for(self, call: Call | None) -> bool:
        unused = self._client and self._client.terms and not self._client.has_masked
        return bool(unused) and call is not None and call == self._masks_for

    def _order(self, call: Call) -> Train | None:
        if not self._has_masks_for(call):
            return None
        self._training_for, state = call, self.state
        # Two sums that shared all updates but one would give that one away.
        return Train(call, state.weights, state.memory, state.offered >= call.base.round)

    def on_trained(self, contribution: Contribution | None, now: float) -> Actions:
        if contribution is None or not self._has_masks_for(self._training_for):
            return super().on_trained(None, now)
        masked = self._masked(contribution.update)
        self.state.offered = max(self.state.offered, masked.base.round)
        return super().on_trained(contribution._replace(update=masked), now)

    def _masked(self, update: Update) -> Update:
        codec, client = self._strategy.up, self._client
        assert isinstance(codec, LinearCodec) and client and client.terms
        numbers = codec.numbers(update.payload)[1].astype(np.int32) * np.int32(client.terms.weight)
        loss = np.int32(whole_loss(update.loss or 0.0, client.size))
        payload = client.mask(np.append(numbers, loss))
        name = client.attempt + hashlib.sha256(payload).digest()[:8]
        return Update(name, update.base, update.rows, None, payload)

    def _taken_back(self, late: Update) -> Weights:
        """It may be in a sum that the gateway has seen, so it must not be sent again."""
        return self.state.memory
