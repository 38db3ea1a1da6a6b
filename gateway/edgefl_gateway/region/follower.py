"""The part of a running regional gateway that faces its root."""

import time

from edgefl.regions.coordinator import RegionalCoordinator
from edgefl.rounds.coordinator import Actions
from edgefl.rounds.gateway_state import SaveStanding, SkipTo, TellRoot
from edgefl.transport.events import Events
from edgefl.transport.link import Connected, Packet
from edgefl.uplink.session import Contact
from edgefl.wire.messages import Message
from edgefl_gateway.region.home import RootHome
from edgefl_gateway.region.uplink import RootUplink
from edgefl_gateway.store import GatewayStore


class RootFollower:
    def __init__(self, store: GatewayStore, rules: RegionalCoordinator, events: Events) -> None:
        self._store, self._home, self._rules = store, RootHome(store), rules
        self.line = RootUplink(
            self._home, events.post, lambda: rules.uplink.on_progress(time.monotonic())
        )

    def start(self) -> None:
        self.line.session.link.__enter__()

    def stop(self) -> None:
        self.line.send(self._rules.uplink.farewell())
        self.line.session.link.__exit__()

    def handle(self, event: Packet | Connected) -> Actions:
        heard, now = self.line.handle(event), time.monotonic()
        if isinstance(heard, Contact):
            return self._rules.on_root_contact(self.line.session.first_serial, heard.fresh, now)
        return self._rules.on_root_message(heard, now) if isinstance(heard, Message) else []

    def perform(self, action: TellRoot | SaveStanding | SkipTo) -> None:
        match action:
            case TellRoot(message):
                self.line.send(message)
            case SaveStanding():
                self._home.save_standing(action)
            case SkipTo(state):
                self._store.commit(state, None, [])
                self._store.prune()
