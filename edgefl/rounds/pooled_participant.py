"""A device's rules for pooled experts: it tells its memory, and follows the gateway's pool."""

from random import Random

from msgspec.structs import replace

from edgefl.methods.pooled_experts.records import Pool
from edgefl.rounds.device_state import DeviceState
from edgefl.rounds.participant import Actions, Participant
from edgefl.rounds.strategy import Strategy
from edgefl.wire.keys import unpack
from edgefl.wire.messages import Notice, Status


class PooledParticipant(Participant):
    """While it is `collecting` the experts of a release, the device is not done."""

    def __init__(
        self, method: Strategy, state: DeviceState, random: Random, memory_mb: int
    ) -> None:
        super().__init__(method, state, random)
        self.pool: Pool | None = None
        self.collecting = False
        self._memory_mb = memory_mb

    @property
    def done(self) -> bool:
        return super().done and not self.collecting

    def _on_notice(self, notice: Notice, now: float) -> Actions:
        if notice.request:
            self.pool = unpack(notice.request, Pool)
        return super()._on_notice(notice, now)

    def _status(self, ask: bool) -> Status:
        return replace(super()._status(ask), memory_limit_mb=self._memory_mb)
