"""The part of a running regional gateway that faces its root."""

import random
import time

from edgefl.methods.method import Method
from edgefl.rounds.coordinator import Actions
from edgefl.rounds.gateway_state import SaveStanding, SkipTo, TellRoot
from edgefl.rounds.regional_coordinator import RegionalCoordinator
from edgefl.rounds.regional_rollout import RegionalRollout
from edgefl.transport.events import Events
from edgefl.transport.link import Connected, Packet
from edgefl.uplink.session import Contact
from edgefl.wire.messages import Message
from edgefl_gateway.region.home import RootHome
from edgefl_gateway.region.line import RootLine
from edgefl_gateway.releases import signer
from edgefl_gateway.store import Store


class RootFollower:
    def __init__(self, store: Store, method: Method, events: Events, now: float) -> None:
        self._store, self._home, assignment = store, RootHome(store), store.assignment()
        self.rules = rules = RegionalCoordinator(
            assignment.job,
            method,
            store.state(),
            RegionalRollout(assignment.job, store.book().releases, signer(store), now),
            store,
            now,
            random.Random(),
            paused=assignment.paused,
            standing=self._home.standing(),
        )
        self.line = RootLine(
            self._home, events.post, lambda: rules.uplink.on_progress(time.monotonic())
        )

    def start(self) -> None:
        self.line.session.link.__enter__()

    def stop(self) -> None:
        self.line.send(self.rules.uplink.farewell())
        self.line.session.link.__exit__()

    def handle(self, event: Packet | Connected) -> Actions:
        heard, now = self.line.handle(event), time.monotonic()
        if isinstance(heard, Contact):
            return self.rules.on_root_contact(self.line.session.first_serial, heard.fresh, now)
        return self.rules.on_root_message(heard, now) if isinstance(heard, Message) else []

    def perform(self, action: TellRoot | SaveStanding | SkipTo) -> None:
        match action:
            case TellRoot(message):
                self.line.send(message)
            case SaveStanding():
                self._home.save_standing(action)
            case SkipTo(state):
                self._store.commit(state, None, [])
                self._store.prune()
