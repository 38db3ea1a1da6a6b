"""Secure aggregation on the gateway: whom each phase waits for, and when to start again."""

import numpy as np
from msgspec.structs import replace

from edgefl.aggregation.running_sum import LARGEST_VALUE
from edgefl.codecs import PayloadError
from edgefl.codecs.base import FULL_LEVELS, LinearCodec
from edgefl.privacy.secure_aggregation import records, ring
from edgefl.privacy.secure_aggregation.masks import mean_loss
from edgefl.privacy.secure_aggregation.records import (
    MAX_WEIGHT,
    Refused,
    Reply,
    Request,
    Withdrawal,
)
from edgefl.privacy.secure_aggregation.server import MaskingServer
from edgefl.rounds.open_round import Opening, OpenRound
from edgefl.wire.errors import Dropped
from edgefl.wire.messages import Call, Update
from edgefl_models.weights import Weights

FIRST_SPACING = 0.002
FIRST_COARSE_REACH = 0.02
MIN_PATIENCE_S = 10.0
MIN_GIVE_UP_S = 300.0
SECRETS_AT_A_TIME = 4


class MaskedRound(OpenRound):
    """A round under secure aggregation. `chosen` holds the devices still in the attempt."""

    def __init__(self, opening: Opening) -> None:
        super().__init__(opening)
        assert isinstance(self._strategy.up, LinearCodec)
        self._codec = self._strategy.up
        self._coarse = self._codec.levels < FULL_LEVELS
        first = FIRST_COARSE_REACH / self._codec.levels if self._coarse else FIRST_SPACING
        names = sorted(self._strategy.shapes)
        self._spacings = {name: opening.notes.get(name, first) for name in names}
        self._shares: dict[str, float] = {}
        plan = self._codec.with_spacings(self.call.plan, [*self._spacings.values()])
        self.call = replace(self.call, plan=plan)
        self._length = sum(self._codec.lengths(plan)) + 1
        self._begin_attempt(opening.now)

    def _begin_attempt(self, now: float) -> None:
        self._server = MaskingServer(self._length)
        self._phase_at = now
        self._total: np.ndarray | None = None
        self.chosen, self.held = set(), {}

    @property
    def quorum(self) -> int:
        server = self._server
        if server.phase == "keys":
            return max(super().quorum, self._job.privacy.threshold)
        if server.phase in ("shares", "update"):
            return max(self._min_summed, server.size // 2 + 1)
        return ring.majority(server.size)

    @property
    def awaited(self) -> set[str]:
        return self.chosen - self._server.answered

    def awaits(self, device: str) -> bool:
        return device in self.chosen and device not in self._server.answered

    def call_to(self, device: str) -> Call | None:
        call = super().call_to(device) if self._server.phase == "update" else None
        if call is None or not self._coarse:
            return call
        # A finer spacing weighs a device more, and unlike a factor adds no bits to the sum.
        spacings = [spacing / self._shares[device] for spacing in self._spacings.values()]
        return replace(call, plan=self._codec.with_spacings(call.plan, spacings))

    def request_to(self, device: str, nudging: bool) -> bytes:
        # A long request may still be on its way. If it was lost, an idle device's reply brings it.
        long = self._server.phase in ("shares", "reveal")
        idle = self._roster.members[device].status.activity == "idle"
        if not self.awaits(device) or (nudging and long and idle):
            return b""
        return records.pack(self._server.request(device))

    def wants(self, device: str, update_id: bytes) -> bool:
        ours = update_id.startswith(self._server.attempt)
        return ours and self._server.phase == "update" and device in self.chosen

    def on_answer(self, device: str, content: bytes) -> None:
        try:
            self._on_reply(device, records.read(content))
        except (Dropped, Refused) as error:
            raise PayloadError(str(error)) from error

    def _on_reply(self, device: str, reply: Request | Reply) -> None:
        if not isinstance(reply, Reply):
            raise Refused("it is a request")
        if reply.attempt != self._server.attempt or not self.awaits(device):
            return
        if isinstance(reply, Withdrawal) and self._server.phase != "keys":
            self.chosen.remove(device)
        else:
            self._server.take(device, self._roster.members[device].signing_key, reply)

    def _add(self, device: str, update: Update) -> None:
        try:
            self._server.add(device, update.payload)
        except Refused as error:
            raise PayloadError(str(error)) from error

    def choose(self, available: set[str], now: float) -> set[str]:
        """Also moves on to the next phase or attempt. Returns those who have a new request."""
        if self._server.phase != "keys" and not self._goes_on(available, now):
            self._begin_attempt(now)
        called = super().choose(available, now) if self._server.phase == "keys" else set()
        done = self.chosen & self._server.answered
        deadline_s = self._job.round.deadline_s
        training = self._server.phase == "update"
        patience_s = deadline_s if training else max(MIN_PATIENCE_S, deadline_s / 10)
        if len(done) < self.quorum or (self.awaited and now < self._phase_at + patience_s):
            return called
        if self._server.phase != "reveal":
            self._next_phase(done, now)
            return set(done)
        if not self._unmask():
            self._begin_attempt(now)
            return super().choose(available, now)
        return set()

    def _goes_on(self, available: set[str], now: float) -> bool:
        server, members = self._server, self._roster.members
        if server.phase in ("consent", "reveal"):  # for which a device need not train
            available = {n for n in self.chosen if not (members[n].absent or members[n].has_left)}
        self.chosen &= (available - self._excused(now)) | server.answered
        give_up_at = self._phase_at + max(MIN_GIVE_UP_S, self._job.round.deadline_s)
        if server.phase != "update" and now >= give_up_at:
            self.chosen &= server.answered
        return len(self.chosen) >= self.quorum

    def _next_phase(self, done: set[str], now: float) -> None:
        server = self._server
        if server.phase == "keys":
            self._min_summed = self.quorum
            server.ask_shares(done)
        elif server.phase == "shares":
            shares = {name: self._weight(self._roster.members[name].rows) for name in done}
            weights = {name: max(1, round(MAX_WEIGHT * share)) for name, share in shares.items()}
            if self._coarse:
                usual = sum(shares.values()) / len(shares)
                self._shares = {name: max(share / usual, 1e-6) for name, share in shares.items()}
                weights = dict.fromkeys(done, 1)
            else:
                self._shares = dict(weights)
            server.ask_updates(weights, self._codec.levels)
        elif server.phase == "update":
            server.ask_consent()
        else:
            server.ask_reveal()
        self.chosen, self._phase_at = done, now

    def _unmask(self) -> bool:
        """False if this attempt can give no sum."""
        if not self._server.can_unmask:
            return bool(self.awaited)
        try:
            self._total = self._server.unmask(SECRETS_AT_A_TIME)
        except Refused:
            return False
        return True

    def may_close(self, now: float) -> bool:
        return self._total is not None

    @property
    def loss(self) -> float | None:
        if self._total is None or self._job.privacy.protects_records:
            return None
        return mean_loss(int(self._total[-1]), len(self.held), self._server.size)

    def mean(self) -> Weights:
        return self._codec.update(self._values(), self.call.plan)

    def notes(self) -> dict[str, float]:
        """The next round's spacings. What a grid cuts off stays in the devices' residuals."""
        largest = (float(np.abs(values).max(initial=0)) for values in self._values())
        headroom, levels = self._codec.headroom, self._codec.levels
        return {
            name: min(max(headroom * value / levels, spacing / 2), LARGEST_VALUE / levels)
            for (name, spacing), value in zip(self._spacings.items(), largest, strict=True)
        }

    def _values(self) -> list[np.ndarray]:
        assert self._total is not None
        weight = sum(self._shares[device] for device in self.held)
        return self._codec.values((self._total[:-1] / weight).astype(np.float32), self.call.plan)
