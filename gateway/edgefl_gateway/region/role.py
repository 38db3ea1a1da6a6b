"""The part of a running regional gateway that faces its root."""

import time
from collections.abc import Callable
from typing import Any

from edgefl.regions.coordinator import RegionalCoordinator
from edgefl.regions.rollout import RegionalRollout
from edgefl.regions.state import SaveUplink, SkipTo, TellRoot
from edgefl.roles.gateway import GatewayRole
from edgefl.rounds.coordinator import Actions, Coordinator
from edgefl.rounds.gateway_state import RoleAction
from edgefl.uplink.session import Contact
from edgefl.wire.messages import Message
from edgefl_gateway.region.home import RootHome
from edgefl_gateway.region.uplink import RootConnected, RootPacket, RootUplink
from edgefl_gateway.store import GatewayStore


class RegionRole(GatewayRole):
    """What a regional gateway runs in the place of its method's role."""

    rollout = RegionalRollout

    def __init__(self, store: GatewayStore) -> None:
        super().__init__(store.context())
        self._home = RootHome(store)

    def coordinator(self, *arguments: Any, paused: bool) -> Coordinator:
        standing = self._home.standing()
        self._rules = RegionalCoordinator(*arguments, standing=standing, paused=paused)
        return self._rules

    def start(
        self, publish: Callable[[str, bytes], object], post: Callable[[object], None]
    ) -> None:
        on_progress = self._rules.uplink.on_progress
        self._uplink = RootUplink(self._home, post, lambda: on_progress(time.monotonic()))
        self._uplink.session.link.__enter__()

    def stop(self) -> None:
        self._uplink.send(self._rules.uplink.farewell())
        self._uplink.session.link.__exit__()

    def on_event(self, event: object) -> Actions | None:
        if not isinstance(event, RootPacket | RootConnected):
            return None
        heard, now = self._uplink.handle(event), time.monotonic()
        self.wants_restart = self._uplink.has_new_job
        if isinstance(heard, Contact):
            return self._rules.on_root_contact(self._uplink.session.first_serial, heard.fresh, now)
        if carried := self._uplink.take_carried_over():
            return self._rules.on_carried_over(carried, now)
        return self._rules.on_root_message(heard, now) if isinstance(heard, Message) else []

    def on_tick(self, now: float) -> None:
        self._uplink.on_tick(now)
        self.problem = self._uplink.problem

    def perform(self, action: RoleAction) -> None:
        match action:
            case TellRoot(message):
                self._uplink.send(message)
            case SaveUplink():
                self._home.save_standing(action)
            case SkipTo(state):
                self._home.store.commit(state, None, [])
                self._home.store.prune()
