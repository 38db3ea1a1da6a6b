"""The gateway's rules for pooled experts: places them, names the peers, and calls the turns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from edgefl.job import Job
from edgefl.methods.pooled_experts.placement import Footprint, place_experts
from edgefl.methods.pooled_experts.records import ExpertPlacement, Peer, Pool, pack
from edgefl.methods.pooled_experts.round import PooledRound
from edgefl.methods.pooled_experts.settings import PooledSettings
from edgefl.rounds.coordinator import Actions, Coordinator
from edgefl.rounds.gateway_state import PeerTraffic, RoleAction, Send
from edgefl.rounds.open_round import Opening, OpenRound
from edgefl.wire.keys import PublicKeys
from edgefl.wire.messages import Notice

# Of the patience. A peer has already waited for the whole of it.
SHARE_FOR_A_DOUBT = 0.25


@dataclass(frozen=True)
class SavePlacement(RoleAction):
    """An order to save the experts' hosts, before any later action."""

    placement: ExpertPlacement


class Pooling(NamedTuple):
    """What the rules know of a pool: the placement on disk, if any, and each device's keys."""

    footprint: Footprint
    placement: ExpertPlacement | None
    keys_of: Callable[[str], PublicKeys]


class PooledCoordinator(Coordinator):
    """The gateway's rules for pooled experts. Its other arguments are a Coordinator's."""

    def __init__(self, job: Job, *arguments: Any, pooling: Pooling, paused: bool = False) -> None:
        # A report from an earlier round must not stand for this round's turn.
        job = replace(job, round=replace(job.round, staleness=0))
        super().__init__(job, *arguments, paused=paused)
        self._pooling, self._placement = pooling, pooling.placement
        self._announced: Pool | None = None
        self._shortage = ""
        self._reported: set[str] = set()  # silent to a peer, and not yet asked about it
        self._doubted: set[str] = set()  # asked, and yet to answer

    @property
    def waiting_for(self) -> str:
        return self._shortage

    def on_tick(self, now: float) -> Actions:
        self._find_the_lost(now, PooledSettings.of(self._job).patience_s)
        return super().on_tick(now)

    def _begin_next(self, now: float) -> Actions:
        if self._placement:
            return super()._begin_next(now)
        footprint, members = self._pooling.footprint, self.roster.members
        rooms = {n: footprint.room(members[n].status.memory_limit_mb) for n in self.ready}
        placed, self._shortage = place_experts(footprint, rooms), ""
        if placed is None and len(rooms) >= self.needed:
            self._shortage = (
                f"Waiting for more devices or memory: those present have room for "
                f"{sum(rooms.values())} of {footprint.layers * footprint.experts} experts."
            )
        if placed is None or not (opened := super()._begin_next(now)):
            return []
        self._placement = placed
        return [SavePlacement(placed), *opened]

    def _new_round(self, opening: Opening) -> OpenRound:
        return PooledRound(opening, self._reported.update)

    def _close(self, closing: OpenRound, now: float) -> Actions:
        assert isinstance(closing, PooledRound)
        return [PeerTraffic(closing.moved_bytes), *super()._close(closing, now)]

    def _advance(self, now: float) -> Actions:
        doubts = self._doubt(now)
        actions = super()._advance(now)
        if (pool := self._pool()) and pool != self._announced:
            self._announced = pool
            told = {
                a.recipient for a in actions if isinstance(a, Send) and type(a.message) is Notice
            }
            actions += [Send(n, self._notice(n, ask=False)) for n in sorted(pool.present - told)]
        return actions + [Send(name, self._notice(name, ask=True)) for name in sorted(doubts)]

    def _doubt(self, now: float) -> set[str]:
        """Spares the next device the wait for a lost host. One that answers loses no turn."""
        members = self.roster.members
        new = {name for name in self._reported if name in members and members[name].present}
        self._reported.clear()
        for name in new:
            members[name].asked_at = now - PooledSettings.of(self._job).patience_s * (
                1 - SHARE_FOR_A_DOUBT
            )
        self._doubted = {name for name in self._doubted | new if members[name].asked_at is not None}
        return new

    def _notice(self, device: str, ask: bool) -> Notice:
        notice, pool = super()._notice(device, ask), self._pool()
        return replace(notice, request=pack(pool)) if pool and device in pool.peers else notice

    def _pool(self) -> Pool | None:
        if self._placement is None:
            return None
        hosts, turn = {host for layer in self._placement for host in layer}, ""
        turns = self.state.progress.notes
        if isinstance(self.round, PooledRound):
            turns, turn = self.round.notes(), self.round.turn
        peers = {
            name: Peer(
                self._pooling.keys_of(name),
                member.present and name not in self._doubted,
                int(turns.get(name, 0)),
            )
            for name, member in self.roster.members.items()
            if member.rows or name in hosts
        }
        return Pool(1, self._placement, peers, turn)
